"""Optimizers that add Gaussian noise and show it to observers."""
