"""Metrics from counts that can be summed over sites, calibration, and the schema of results.json."""
