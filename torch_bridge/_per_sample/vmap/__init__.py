"""Runs a loss for many examples at once, under vmap and a `TorchFunctionMode`.

A tensor is called mapped if vmap has wrapped it, so that each example has its own values. Any other
tensor is called shared.
"""
