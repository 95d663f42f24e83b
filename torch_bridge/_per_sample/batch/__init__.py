"""Cuts a batch into examples, and joins what the loss returns beside itself."""
