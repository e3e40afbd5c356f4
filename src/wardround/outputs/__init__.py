"""The rules for what a command may write: no output replaces an input, a protected file or a file of the user."""
