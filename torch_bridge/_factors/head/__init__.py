"""A language model's head, whose logits are computed a tile at a time and never stored."""
