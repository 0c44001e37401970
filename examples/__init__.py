"""Examples, run from the repository root as `python -m examples.NAME`."""
