"""Runs a loss for many examples at once, under vmap and one torch function mode."""
