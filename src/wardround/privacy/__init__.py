"""Keys, secure aggregation, Gaussian noise and the privacy ledger."""
