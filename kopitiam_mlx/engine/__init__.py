"""Generating replies with a model."""
