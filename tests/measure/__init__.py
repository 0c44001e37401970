"""Tests of the engines and their checks, mostly against the oracle."""
