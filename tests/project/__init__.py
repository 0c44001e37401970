"""Tests of the project as a whole: its layout, its docs, its examples and its wheel."""
