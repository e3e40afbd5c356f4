"""One-shot methods in which the coordinator distils the sites' networks into one, on synthetic images."""
