"""Tests of trainings with Opacus."""
