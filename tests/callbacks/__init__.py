"""Tests of the callbacks, through whole fits."""
