"""Ollama's API. `replies` and `embedding` translate to the engine's request, and `catalog` describes the models."""
