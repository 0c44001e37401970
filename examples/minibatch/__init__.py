"""Minibatch training on MNIST with hidden batches: Langevin dynamics and noisy Adam."""
