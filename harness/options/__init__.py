"""The options that the command line and the Python API share. Each field is a flag and a keyword."""
