"""Checks what a running loss modifies, which data it reads, and which tensors it keeps."""
