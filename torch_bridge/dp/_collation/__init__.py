"""Checks that an example's gradient does not depend on the examples that it is collated with.

Clipping bounds an example's own gradient, but not its effect on the others through padding or
mixup. So a few examples are collated alone and beside others, and their gradients are compared.
"""
