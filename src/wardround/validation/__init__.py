"""Validation of a site's data before training or prediction. Importing it does not import torch."""
