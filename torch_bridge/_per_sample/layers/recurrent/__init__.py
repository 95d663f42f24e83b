"""Layer rules for `nn.LSTM`, `nn.GRU` and `nn.RNN` (`sequences`), and for their cells (`cells`).

The sequences of all examples form one batch. A weight's factors have a row for each step, as those
of a linear layer have one for each token. They need the gradients of the gates, which torch's fused
kernels keep to themselves. `fused` gets them out of such a kernel, and `stepwise` does without one.
"""
