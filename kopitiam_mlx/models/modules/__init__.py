"""The modules that we put in mlx-lm's models. Each is the same on every backend."""
