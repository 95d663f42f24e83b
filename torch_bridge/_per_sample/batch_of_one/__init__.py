"""Diagnoses losses that fail, or lose their gradient, only on a batch of one example."""
