"""Saving and restoring what a side pass could change."""
