"""Weights that a loss computes from parameters alone, as weight normalisation does.

Such a weight is computed once for all examples, and a layer records its gradient's factors as it
would a parameter's. `rules` handles the calls that compute it, `pullbacks` backpropagates the
factors to the parameters, and `other_calls` keeps every other use of such a weight correct.
"""
