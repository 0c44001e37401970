"""Engines turn one training step into a few numbers per pair. They know torch, but not Lightning."""
