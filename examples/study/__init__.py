"""Supersample studies that the `lightning-cmi` command runs from a YAML file."""
