"""FlexAttention's score and mask functions, for torch.

On every call, `tracing` runs the functions on symbolic values and records their torch calls as a
`tape`, so no cached trace can go stale. Once for each distinct tape, `lowering` splits it in two:
an elementwise program that the kernels run on each score, and terms. A term is a part that does not
depend on the score, such as `slopes[h]` or `table[q_idx - kv_idx]`. `terms` computes those with
torch's own operators, and the kernels read them as operands.
"""
