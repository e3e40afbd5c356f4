"""One module per method, and the protocol they meet."""
