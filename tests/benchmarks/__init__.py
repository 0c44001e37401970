"""Measurements of time and memory, which are too slow and too noisy for the test suite."""
