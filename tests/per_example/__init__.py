"""Tests of the per-example gradients and the layer rules."""
