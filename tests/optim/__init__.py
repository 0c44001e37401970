"""Tests of the noisy optimizers."""
