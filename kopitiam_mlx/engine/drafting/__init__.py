"""Speculation: guessing the next tokens, so that one pass over the weights can check several."""
