"""The parts of DP-SGD that hold no tensors, for both engines."""
