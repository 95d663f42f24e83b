"""Norms, weighted sums, inner products and projections of per-example gradients, and clipping."""
