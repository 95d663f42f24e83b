"""Score and mask functions in torch.

At every call, `tracing` runs a function on symbols and gets a `tape`, so nothing can go stale.
Once for each distinct tape, `lowering` splits it into a program for the kernels and terms, which
`terms` then computes with torch's own operators.
"""
