"""Finds what goes wrong in a loss only because it is shown one example at a time."""
