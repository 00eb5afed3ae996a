"""Which names a file may use: the default table, what a caller grants, and the one resolver of names."""
