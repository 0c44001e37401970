"""Tests of following, fetching and collating examples."""
