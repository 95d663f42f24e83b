"""Traces one example's gradient, and finds the factors of each parameter's gradient in it."""
