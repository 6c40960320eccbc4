"""Readers of the files that the command line takes."""
