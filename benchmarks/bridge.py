"""Measures torch_bridge's overhead for each JAXATTN_BRIDGE: per call, per new shape, in memory."""

import argparse
import gc
import itertools
import os
import statistics
from collections.abc import Callable, Iterator

import torch
from measure import Ratio, resident_megabytes, seconds

import torch_bridge

STOCK = "torch"
# A new shape compiles a program on the route through JAX, so that route is given fewer.
SHAPES_FOR_MEMORY = {"direct": 6000, "jax": 300}
CALLS_PER_ROUND = 10

Shape = tuple[int, int]  # The batch size and the length.


def training_step(contender: str, shape: Shape, device: str) -> Callable[[], None]:
    """Returns a forward and backward pass with next to no arithmetic."""
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    *leaves, out_grad = (
        torch.randn(shape[0], 2, shape[1], 8, dtype=dtype, device=device) for _ in range(4)
    )
    for leaf in leaves:
        leaf.requires_grad_()
    attend: Callable[..., torch.Tensor] = torch.nn.functional.scaled_dot_product_attention
    if contender != STOCK:
        os.environ["JAXATTN_BRIDGE"] = contender
        attend = torch_bridge.scaled_dot_product_attention

    def step() -> None:
        torch.autograd.grad(attend(*leaves), leaves, out_grad)

    return step


def time_of(contender: str, shapes: list[Shape], device: str) -> float:
    """Returns the host's median seconds for a step, over one step for each shape."""
    steps = [training_step(contender, shape, device) for shape in shapes]
    if device != "cpu":
        torch.cuda.synchronize()  # A full queue of launches would make the host wait.
    return statistics.median(seconds(step) for step in steps)


def new_shapes() -> Iterator[Shape]:
    """Yields every shape once, the smallest first."""
    for total in itertools.count(3):
        yield from ((batch, total - batch) for batch in range(1, total - 1))


def microseconds(times: list[float]) -> str:
    """Returns the median, with the quartiles in brackets."""
    low, median, high = (1e6 * x for x in statistics.quantiles(times, n=4, method="inclusive"))
    return f"{median:.0f} ({low:.0f}-{high:.0f})"


def compare(title: str, route: str, rounds: list[list[Shape]], device: str) -> None:
    times: dict[str, list[float]] = {STOCK: [], route: []}
    for number, shapes in enumerate(rounds):
        for contender in sorted(times, reverse=number % 2 == 1):
            times[contender].append(time_of(contender, shapes, device))
    ours, stock = (microseconds(times[name]) for name in (route, STOCK))
    ratio = Ratio.of(times[route], times[STOCK])
    print(f"  {title:24}{ratio} times torch's: {ours} against {stock} us", flush=True)


def kilobytes_per_shape(route: str, shapes: list[Shape], device: str) -> str:
    """Returns the process's mean growth, with the least and the most of any quarter in brackets."""
    step, start = max(len(shapes) // 4, 1), resident_megabytes()
    before, quarters = start, []
    for first in range(0, len(shapes), step):
        for shape in (quarter := shapes[first : first + step]):
            training_step(route, shape, device)()
        gc.collect()
        after = resident_megabytes()
        quarters.append(1e3 * (after - before) / len(quarter))
        before = after
    mean = 1e3 * (before - start) / len(shapes)
    return f"{mean:.1f} ({min(quarters):.1f} to {max(quarters):.1f})"


def memory_growth(route: str, shapes: list[Shape], device: str) -> None:
    """Prints the growth for each third of the shapes. By the last, the bridge's caches are full."""
    third = len(shapes) // 3
    thirds = [shapes[first : first + third] for first in (0, third, 2 * third)]
    growth = ", ".join(kilobytes_per_shape(route, x, device) for x in thirds)
    print(f"  {'host memory':24}{growth} KB a new shape, over three runs of {third}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--route", action="append", choices=SHAPES_FOR_MEMORY, help="default: both")
    parser.add_argument("--rehearse", action="store_true", help="too few rounds to measure")
    options = parser.parse_args()
    device, rounds = options.device, 2 if options.rehearse else 20
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch sees none")
    print(f"Forward and backward on {device}, with {torch.get_num_threads()} threads")
    for route in options.route or SHAPES_FOR_MEMORY:
        print(f"JAXATTN_BRIDGE={route}")
        for contender in (STOCK, route):
            time_of(contender, [(1, 2)] * CALLS_PER_ROUND, device)
        compare("a tiny call", route, [[(1, 2)] * CALLS_PER_ROUND] * 5 * rounds, device)
        shapes = itertools.islice(new_shapes(), 1, None)
        unseen = [list(itertools.islice(shapes, 1 + rounds // 5)) for _ in range(rounds)]
        compare("a new shape each time", route, unseen, device)
        # malloc keeps what the largest shape needed, so that one comes first.
        later = list(itertools.islice(shapes, 3 if options.rehearse else SHAPES_FOR_MEMORY[route]))
        memory_growth(route, sorted(later, key=lambda x: -x[0] * x[1]), device)


if __name__ == "__main__":
    main()
