"""The bounds on a file. `save` keeps to them, and `load` refuses what exceeds them."""

MAX_HEADER = 100_000_000  # bytes; the limit of safetensors
MAX_NODES = 1_000_000
MAX_NESTING = 1_000  # values within values
MAX_INLINE = 24  # levels of containers written in place; deeper ones go to the table of values
MAX_DIMENSIONS = 64  # of a tensor
MAX_UNSTORED = 1_000_000  # items that a value may have beyond those stored, if load has to go through it
MAX_BASES = 16  # a file's base, the base of that, and so on
BORROWED_PER_BYTE = 8  # that a file may take from its bases, for each byte that they store

# The attributes of all nodes together. Equal nodes store theirs once, so a small file could claim very many.
MEMBERS_ALLOWED = 1_000_000
MEMBERS_PER_BYTE = 20

# What constructors may spend in one load: a fixed amount, and more for each byte of values that the
# file holds, or for each of its items, which are its nodes and its stored tensors.
BYTES_ALLOWED = 256 << 20
BYTES_PER_BYTE = 16
CALLS_ALLOWED = 20_000  # of torch
CALLS_PER_ITEM = 500
STEPS_ALLOWED = 1_000_000  # of Python
STEPS_PER_ITEM = 20_000
