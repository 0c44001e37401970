"""Tests of the study commands of `lightning-cmi`."""
