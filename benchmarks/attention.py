"""Forward plus backward, beside torch's and JAX's own attention. It uses the GPU if there is one.

All contenders take turns within one run, so that noise hits them alike. Each line gives a median
time, and the median and quartiles of its per-round ratio to the JAX call of jaxattn.
"""

import argparse
import functools
import platform
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import jaxattn
import torch_bridge

# A step gives the output and the three gradients, as [batch, length, heads, dim].
Step = Callable[[], Any]


class Shape(NamedTuple):
    name: str
    dims: tuple[int, int, int, int]
    causal: bool

    @property
    def flops(self) -> float:
        batch, length, heads, dim = self.dims
        return 14 * batch * heads * length**2 * dim / (2 if self.causal else 1)


SHAPES = [
    Shape("ViT-B", (16, 197, 12, 64), False),
    Shape("GPT-2", (4, 1024, 12, 64), True),
    Shape("long", (1, 4096, 8, 64), True),
    Shape("wide", (2, 1024, 8, 128), False),
]
GPU_SHAPES = [*SHAPES, Shape("GPT-2, 32 examples", (32, 1024, 12, 64), True)]


def jax_step(attend: Any, inputs: list[Any], dtype: str) -> Step:
    arrays = [jnp.asarray(x, dtype) for x in inputs]

    @jax.jit
    def step(query: jax.Array, key: jax.Array, value: jax.Array, out_grad: jax.Array) -> Any:
        out, pull_back = jax.vjp(attend, query, key, value)
        return out, *pull_back(out_grad)

    return lambda: step(*arrays)


def torch_step(attend: Any, inputs: list[Any], dtype: str, device: str, how: str) -> Step:
    """`how` is "contiguous", "transposed" (as transformers has it) or "vmap(grad)"."""
    tensors = [torch.tensor(x).to(device, getattr(torch, dtype)).transpose(1, 2) for x in inputs]
    *leaves, out_grad = (x.contiguous() if how == "contiguous" else x for x in tensors)

    def one_example(*example: torch.Tensor) -> list[torch.Tensor]:
        out, pull_back, *_ = torch.func.vjp(attend, *(x[None] for x in example[:3]))
        return [x[0] for x in (out, *pull_back(example[3][None]))]

    def step() -> Any:
        if how == "vmap(grad)":
            results = torch.func.vmap(one_example)(*leaves, out_grad)
        else:
            out = attend(*(x.requires_grad_() for x in leaves))
            results = [out.detach(), *torch.autograd.grad(out, leaves, out_grad)]
        return [x.transpose(1, 2) for x in results]

    return step


def contenders(shape: Shape, dtype: str, device: str) -> Iterator[tuple[str, Step]]:
    """The first is the one that the others are compared with."""
    random = np.random.default_rng(0)
    inputs = [random.standard_normal(shape.dims, np.float32) for _ in range(4)]
    causal: Any = functools.partial(functools.partial, is_causal=shape.causal)

    def torch_with(backend: SDPBackend, query: Any, key: Any, value: Any) -> torch.Tensor:
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                query, key, value, is_causal=shape.causal
            )

    yield (
        "jaxattn",
        jax_step(causal(jaxattn.dot_product_attention, implementation=device), inputs, dtype),
    )
    functions = {
        "torch_bridge": causal(torch_bridge.scaled_dot_product_attention, implementation=device),
        "torch flash": functools.partial(torch_with, SDPBackend.FLASH_ATTENTION),
    }
    if device == "cuda":
        functions["torch efficient"] = functools.partial(torch_with, SDPBackend.EFFICIENT_ATTENTION)
        functions["torch cuDNN"] = functools.partial(torch_with, SDPBackend.CUDNN_ATTENTION)
    for name, function in functions.items():
        for how in ("contiguous", "transposed", "vmap(grad)"):
            yield f"{name}, {how}", torch_step(function, inputs, dtype, device, how)
    for name in ("cudnn", "xla") if device == "cuda" else ():
        yield (
            f"jax.nn {name}",
            jax_step(causal(jax.nn.dot_product_attention, implementation=name), inputs, dtype),
        )


def as_numpy(results: Any) -> list[Any]:
    return [
        x.float().cpu().numpy() if torch.is_tensor(x) else np.asarray(x, np.float32)
        for x in results
    ]


def agreeing_contenders(shape: Shape, dtype: str, device: str) -> dict[str, Step]:
    steps: dict[str, Step] = {}
    expected = None
    for name, step in contenders(shape, dtype, device):
        try:
            results = as_numpy(step())
        except (RuntimeError, NotImplementedError, ValueError) as error:
            if name.startswith(("jaxattn", "torch_bridge")):
                raise
            print(f"  {name:30} refuses: {str(error).splitlines()[0][:60]}")
            continue
        expected = expected or results
        limit = 1e-4 if dtype == "float32" else 2e-2
        for actual, wanted in zip(results, expected, strict=True):
            if not np.linalg.norm(actual - wanted) <= limit * np.linalg.norm(wanted):
                raise SystemExit(f"{name} disagrees with jaxattn on {shape.name} in {dtype}")
        steps[name] = step
    return steps


def seconds(step: Step, device: str) -> float:
    calls = 5 if device == "cuda" else 1  # On a card, launches queue as they do in training.
    time.sleep(0.02)  # The last contender's threads stop spinning.
    start = time.perf_counter()
    for _ in range(calls):
        results = step()
    jax.block_until_ready(results)
    if device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def measure(shape: Shape, dtype: str, device: str, rounds: int) -> None:
    print(f"\n{shape.name} {list(shape.dims)}{', causal' * shape.causal}, {dtype}", flush=True)
    steps = agreeing_contenders(shape, dtype, device)
    # In a new order each round: whether a step's results land in pages that the allocator still
    # holds depends on which step ran before it.
    times, random = np.empty((rounds, len(steps))), np.random.default_rng(0)
    for row in times:
        for i in random.permutation(len(steps)):
            row[i] = seconds(list(steps.values())[i], device)
    for name, column in zip(steps, times.T, strict=True):
        median = np.median(column)
        low, ratio, high = np.percentile(column / times[:, 0], [25, 50, 75])
        print(
            f"  {name:30}{1e3 * median:9.2f} ms{shape.flops / median / 1e9:9.0f} GFLOP/s"
            f"{ratio:7.2f} x ({low:.2f} to {high:.2f})",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--rounds", type=int, default=25)
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    warnings.filterwarnings("ignore", category=UserWarning)  # Peers explain their slow paths.
    jax.config.update("jax_default_matmul_precision", "highest")  # As torch's default is.
    jax.config.update("jax_default_device", jax.devices(options.device)[0])
    hardware = (
        torch.cuda.get_device_name()
        if on_gpu
        else f"{torch.get_num_threads()} {platform.machine()} cores"
    )
    print(f"{hardware}; jax {jax.__version__}, torch {torch.__version__}")
    for dtype in ("bfloat16", "float32") if on_gpu else ("float32",):
        for shape in GPU_SHAPES if on_gpu else SHAPES:
            measure(shape, dtype, options.device, options.rounds)


if __name__ == "__main__":
    main()
