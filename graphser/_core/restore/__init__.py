"""A `Graph` to live objects: audit, construct, lay the saved state over, bind the values."""
