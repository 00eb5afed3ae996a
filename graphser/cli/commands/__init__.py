"""The commands. Each module has `add_parser(subparsers)`, which sets `run`, a function of the arguments.

All are imported at every start, so each imports torch and other slow libraries only inside `run`.
"""
