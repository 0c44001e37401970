"""Tests of supersample studies."""
