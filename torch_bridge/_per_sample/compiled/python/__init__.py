"""Finds the Python state that a loss reads, and checks later that it is still the same."""
