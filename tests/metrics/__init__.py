"""Tests of the metrics, without a Trainer."""
