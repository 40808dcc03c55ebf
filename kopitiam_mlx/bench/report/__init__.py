"""A report as data, and what is derived from it."""
