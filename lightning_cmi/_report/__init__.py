"""Pooling, tables and figures of finished runs."""
