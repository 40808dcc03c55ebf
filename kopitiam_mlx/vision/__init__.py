"""From an image's bytes to the rows that a text model takes in place of token embeddings."""
