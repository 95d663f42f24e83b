"""Records the operators that a loss runs, and replays them."""
