"""Minibatch training on MNIST with hidden batches: Langevin dynamics and noisy Adam.

The commands are `train`, `sweep` and `exposure`, and configs/ holds their settings. They read the
images with `data` and `features`, and make each run with `experiment`.
"""
