"""GGUF's weight types, each described once as a way into one common form."""
