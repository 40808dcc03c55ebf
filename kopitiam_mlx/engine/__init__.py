"""Generating replies for many requests at once, on any backend, with no HTTP."""
