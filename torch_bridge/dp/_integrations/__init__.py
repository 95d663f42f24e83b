"""Subclasses of the private optimizer and data loader, for Accelerate and Lightning."""
