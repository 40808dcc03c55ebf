"""Llama, and the models that are stored as it: Mistral and SmolLM."""

from .base import Architecture

ARCHITECTURES = {"llama": Architecture("llama", adjacent_rope_pairs=True)}
