"""A graph and its raw bytes, to and from a file. Nothing here needs torch."""
