"""The results of a run as results.json and as self-contained HTML pages."""
