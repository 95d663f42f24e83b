"""Defers the logits of a language model's head, so that a loss can reduce them tile by tile."""
