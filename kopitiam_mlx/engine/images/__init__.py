"""Images in the engine: taking them from a chat, placing their rows in its prompt, and encoding them."""
