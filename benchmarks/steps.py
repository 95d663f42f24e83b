"""One timed step of a shape, in JAX and in torch, by us or by a peer.

A step returns the output and, unless the shape is forward only, the gradients of the query, the
key, the value and a learned bias.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from shapes import Shape
from torch.nn.attention import SDPBackend, sdpa_kernel

import jaxattn
import torch_bridge

Step = Callable[[], Any]
TORCH_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "math": SDPBackend.MATH,
}


class Replay:
    """A torch step as a CUDA graph. Each call runs its kernels again, without Python."""

    def __init__(self, step: Step) -> None:
        self._step = step  # The graph reads its inputs, so they must stay alive.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # Compiling, and an unsupported peer's error, must come before the capture.
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=stream):
            self._results = step()

    def __call__(self) -> Any:
        self._graph.replay()
        return self._results


def _differentiated(shape: Shape) -> list[str]:
    return ["query", "key", "value", *["bias"] * (shape.bias == "learned")]


def _per_example(vmap: Any, step: Any, arrays: dict[str, Any]) -> Any:
    """Maps `step` over the examples. They share the bias, and each gets a gradient for it."""

    def one_example(example: dict[str, Any]) -> list[Any]:
        return [x[0] for x in step({n: x if n == "bias" else x[None] for n, x in example.items()})]

    return vmap(one_example, ({name: None if name == "bias" else 0 for name in arrays},))


def in_jax(shape: Shape, device: str, mapped: bool = False, peer: str | None = None) -> Step:
    """`peer` is one of jax.nn's implementations, or None for ours."""
    arrays = {name: jnp.asarray(x, shape.dtype) for name, x in shape.inputs().items()}
    if shape.padded:
        arrays["key_value_seq_lengths"] = jnp.asarray(shape.lengths)
    attend: Any = functools.partial(
        jax.nn.dot_product_attention if peer else jaxattn.dot_product_attention,
        implementation=peer or device,
        is_causal=shape.causal,
        local_window_size=(shape.window - 1, 0) if shape.window else None,
    )

    def step(arrays: dict[str, Any]) -> list[Any]:
        fixed, names = dict(arrays), _differentiated(shape)
        out_grad = fixed.pop("out_grad")
        out, pull_back = jax.vjp(lambda x: attend(**fixed | x), {n: arrays[n] for n in names})
        (grads,) = pull_back(out_grad)
        return [out, *(grads[name] for name in names)]

    compiled = jax.jit(_per_example(jax.vmap, step, arrays) if mapped else step)
    return lambda: compiled(arrays)


def in_torch(shape: Shape, device: Any, mapped: bool = False, peer: str | None = None) -> Step:
    """`peer` is one of torch's back ends, or None for ours. `mapped` runs it under vmap(grad).

    The peer "fused" is torch's own choice, which on a CPU is its fused kernel. Selecting that
    kernel by name would add tens of microseconds to each call.
    """
    tensors = {}
    for name, array in shape.inputs().items():
        x = torch.tensor(array).to(device, getattr(torch, shape.dtype))
        x = x if name == "bias" else x.transpose(1, 2)
        tensors[name] = x.contiguous() if shape.contiguous else x
    if shape.padded:
        lengths = torch.tensor(shape.lengths).view(-1, 1, 1, 1)
        tensors["mask"] = (torch.arange(shape.keys or shape.queries) < lengths).to(device)
    options: dict[str, Any] = {"dropout_p": shape.dropout, "enable_gqa": bool(shape.key_heads)}

    def attend(given: dict[str, Any]) -> torch.Tensor:
        operands = given["query"], given["key"], given["value"]
        mask, bias, causal = given.get("mask"), given.get("bias"), shape.causal
        if not peer:
            return torch_bridge.scaled_dot_product_attention(
                *operands,
                attn_mask=mask,
                bias=bias,
                is_causal=causal,
                implementation=device,
                **options,
            )
        if bias is not None and causal:  # torch takes one mask.
            mask, causal = torch.ones_like(bias[0, 0], dtype=torch.bool).tril(), False
        if bias is not None:
            mask = bias if mask is None else bias.where(mask, -torch.inf)
        with sdpa_kernel(TORCH_BACKENDS[peer]) if peer != "fused" else contextlib.nullcontext():
            return torch.nn.functional.scaled_dot_product_attention(
                *operands, attn_mask=mask, is_causal=causal, **options
            )

    def step(given: dict[str, Any]) -> list[torch.Tensor]:
        if shape.forward_only:
            return [attend(given).transpose(1, 2)]
        if mapped:
            leaves = {name: given[name] for name in _differentiated(shape)}
            out, pull_back, *_ = torch.func.vjp(lambda x: attend(given | x), leaves)
            grads = list(pull_back(given["out_grad"])[0].values())
        else:
            leaves = {
                name: given[name].detach().requires_grad_() for name in _differentiated(shape)
            }
            out = attend(given | leaves)
            grads = list(torch.autograd.grad(out, list(leaves.values()), given["out_grad"]))
        return [*(x.transpose(1, 2) for x in (out.detach(), *grads[:3])), *grads[3:]]

    vmap = functools.partial(torch.func.vmap, randomness="different")
    return functools.partial(_per_example(vmap, step, tensors) if mapped else step, tensors)
