"""The reports' HTML, CSS and scripts."""
