"""Trainings that are generated from a seed, and their comparison with the literal oracle."""
