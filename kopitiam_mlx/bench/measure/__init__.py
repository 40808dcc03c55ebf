"""Running and timing. It returns plain data."""
