"""The HTTP server: a file for each API, which translates to the engine's one request type."""
