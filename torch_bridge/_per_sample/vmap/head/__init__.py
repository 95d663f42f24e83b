"""Defers the output of a large head, so that a loss can consume it in tiles."""
