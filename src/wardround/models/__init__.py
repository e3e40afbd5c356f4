"""Classifiers, and the saved model."""
