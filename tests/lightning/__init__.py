"""Tests of the contact with Lightning: its hooks, loggers and private parts, and the refusals."""
