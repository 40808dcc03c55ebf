"""The machine's description and its limits."""
