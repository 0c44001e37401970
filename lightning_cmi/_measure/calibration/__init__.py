"""Finds out by experiment how a training step can be read example by example."""
