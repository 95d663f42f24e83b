"""Checks the per-sample gradients against a plain loop, and explains a difference."""
