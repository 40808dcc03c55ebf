"""Real models' shapes, and files of random weights in them."""
