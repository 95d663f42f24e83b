"""Norms, weighted sums, inner products and projections of per-example gradients, and clipping.

A layer's gradient for one example is `left.mT @ right`. These two *factors* hold the layer's output
gradient and its input, with one row for each token, and have the widths `p` and `q`. To *form* a
gradient is to compute that product, which makes it *dense*. A *ghost norm* is a norm that is
computed from the factors alone. docs/clipping.md has the mathematics.
"""
