"""Weights that a loss computes from parameters alone, as weight normalisation does.

Such a weight is computed once for all examples, and a layer records its gradient's factors as it
would a parameter's. `rules` knows the calls that compute it, `pullbacks` carries the factors back
through those to the parameters, and `other_calls` keeps every other use of such a weight right.
"""
