"""Bytes on the wire: addresses, connections, server-sent events, and keeping secrets out of results."""
