"""Comparisons of two routes to one number, when each runs, and what is kept of their outcomes."""
