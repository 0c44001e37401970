"""Tests of saving and restoring the random streams."""
