"""The CPU's arithmetic, in the vector language. Nothing here allocates or runs anything."""
