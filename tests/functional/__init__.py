"""Tests of the mathematics, against literal formulas and outside references."""
