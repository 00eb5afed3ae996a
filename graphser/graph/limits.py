"""The bounds on a file. `save` keeps to them, and `load` refuses what exceeds them."""

MAX_HEADER = 100_000_000  # bytes; the limit of safetensors
MAX_NODES = 1_000_000
MAX_NESTING = 1_000  # values within values
MAX_INLINE = 24  # levels of containers written in place; deeper ones go to the table of values
