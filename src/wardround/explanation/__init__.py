"""Explain one record's prediction by image regions, words of the note and similar past cases."""
