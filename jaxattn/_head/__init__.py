"""A language model's head and its cross-entropy, computed a tile of the vocabulary at a time."""
