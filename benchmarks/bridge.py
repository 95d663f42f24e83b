"""What the torch bridge itself costs on the CPU: per call, per new shape, and in memory."""

import statistics
from collections.abc import Callable

import jax
import torch
from measure import resident_megabytes, seconds

import torch_bridge

SHAPES = 6000


def training_step(
    attend: Callable[..., torch.Tensor], batch: int, length: int
) -> Callable[[], object]:
    leaves = [torch.randn(batch, 2, length, 8, requires_grad=True) for _ in range(3)]
    out_grad = torch.randn(batch, 2, length, 8)
    return lambda: torch.autograd.grad(attend(*leaves), leaves, out_grad)


def fixed_cost() -> None:
    x = torch.ones(64)
    steps = {
        "torch_bridge, forward and backward": training_step(
            torch_bridge.scaled_dot_product_attention, 1, 2
        ),
        "torch, forward and backward": training_step(
            torch.nn.functional.scaled_dot_product_attention, 1, 2
        ),
        "one of its four DLPack imports": lambda: jax.dlpack.from_dlpack(x),
    }
    rounds = [[seconds(step) for step in steps.values()] for _ in range(1000)]
    print("A call with next to no arithmetic")
    for name, times in zip(steps, zip(*rounds, strict=True), strict=True):
        print(f"  {name:36}{1e6 * statistics.median(times):6.0f} us")


def new_shapes() -> None:
    print("A new shape on every step, forward and backward")
    times = []
    for i in range(SHAPES):
        times.append(
            seconds(
                training_step(torch_bridge.scaled_dot_product_attention, 1 + i % 80, 3 + i // 80)
            )
        )
        if (i + 1) % (SHAPES // 12) == 0:
            size = resident_megabytes()
            step = 1e3 * statistics.median(times[-100:])
            print(f"  {i + 1:5} shapes: {step:4.0f} ms a step, {size:.0f} MB resident", flush=True)


if __name__ == "__main__":
    fixed_cost()
    new_shapes()
