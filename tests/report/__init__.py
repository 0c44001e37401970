"""Tests of pooling, `lightning-cmi table` and `find_noise`."""
