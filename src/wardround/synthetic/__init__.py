"""Procedural X-rays and template notes. Nothing here is clinical data."""
