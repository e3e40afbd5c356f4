"""Time, memory and traffic."""
