"""GGUF files: their headers, their shards, and the feed-forward blocks in them."""
