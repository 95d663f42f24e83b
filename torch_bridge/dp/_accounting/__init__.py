"""The privacy budget, and the checkpoints that hold it."""
