"""Scores on public and synthetic data."""
