"""What `generate` and `chat` do only on a terminal. Each module is imported when it is first needed."""
