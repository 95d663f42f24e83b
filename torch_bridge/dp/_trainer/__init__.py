"""DP-SGD for transformers' `Trainer` and its subclasses."""
