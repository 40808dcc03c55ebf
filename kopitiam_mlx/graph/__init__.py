"""What a model does to one token, as a small graph. It is traced from mlx-lm's definition."""
