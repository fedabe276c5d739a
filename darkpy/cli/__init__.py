"""Thin commands over the Python API. Heavy imports wait until a command runs, so that --help is quick."""
