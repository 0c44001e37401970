"""Tests of the argument checks, the writing of files, and the stored formats."""
