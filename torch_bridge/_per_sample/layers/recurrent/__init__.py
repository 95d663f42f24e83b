"""Layer rules for `nn.LSTM`, `nn.GRU` and `nn.RNN` (`sequences`), and for their cells (`cells`).

The sequences of all examples form one batch. A weight's factors have a row for each step, as those
of a linear layer have one for each token. They need the gradients of the gates, which torch's fused
kernels do not return. `fused` makes such a kernel return them, and `stepwise` avoids the kernel.
"""
