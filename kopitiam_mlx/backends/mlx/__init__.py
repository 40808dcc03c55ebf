"""The `mlx` backend, and the layout that it shares with `metal`."""
