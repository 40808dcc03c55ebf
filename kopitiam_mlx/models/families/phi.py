"""Phi-3."""

from .base import Architecture

ARCHITECTURES = {"phi3": Architecture("phi3", fused_qkv=True)}
