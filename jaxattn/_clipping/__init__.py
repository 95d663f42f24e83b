"""The sum of clipped per-example gradients, without those gradients in memory."""
