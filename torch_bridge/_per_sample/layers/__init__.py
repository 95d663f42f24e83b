"""Layer rules, which run a layer on its shared weight and record its gradient's factors.

The factors are the layer's input and its output's gradient. Each example's weight gradient is their
product, which ghost clipping never needs to form.
"""
