"""Examples, loaders and pairs. This layer knows torch, but not Lightning."""
