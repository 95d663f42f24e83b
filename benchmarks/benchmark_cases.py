"""The benchmark's cases: what is compared with what, on which shapes."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import function_steps
import numpy as np
import shapes
import steps
from function_steps import MASK_FUNCTIONS, SCORE_FUNCTIONS
from shapes import GPT2, SHAPES, VIT, Shape

Maker = Callable[[], steps.Step]

# The speed-up that each kind of case must reach on a CPU, as a geometric mean over its shapes.
REQUIRED = {
    "plain": 1.25,
    "vmap": 1.3,
    "jax.nn": 4.0,
    "decoding": 1.0,
    "short": 1.0,
    "forward": 1.0,
    "wide heads": 1.0,
    "bias": 3.0,
    "score_mod": 0.625,  # At most 1.6 times as long as our plain attention.
    "dense bias": 4.0,
    "mask_mod": 0.715,  # At most 1.4 times as long as our built-in option.
}
# How many megabytes more than its peer each case of a kind may take.
SPARE_MEGABYTES = {"score_mod": 50}


class BenchmarkCase(NamedTuple):
    """One comparison. Each Maker builds a step only when the case runs, to save memory."""

    kind: str
    shape: Shape
    ours: Maker
    peers: dict[str, Maker]  # The speed-up is over the fastest of them.
    same_results: bool = True


def _in_jax(shape: Shape, mapped: bool = False, peer: str | None = None) -> Maker:
    return functools.partial(steps.in_jax, shape, "cpu", mapped, peer)


def _against_torch(
    kind: str, shape: Shape, mapped: bool = False, peer: str = "fused"
) -> BenchmarkCase:
    """Compares the bridge with torch's attention, on the same tensors."""
    ours = functools.partial(steps.in_torch, shape, "cpu", mapped)
    return BenchmarkCase(kind, shape, ours, {f"torch {peer}": functools.partial(ours, peer)})


def _with_function(
    shape: Shape, make: Callable[..., steps.Step], prefix: str = ""
) -> BenchmarkCase:
    """Compares a score or mask function with our built-in options for the same visible scores."""
    is_mask = shape.function in MASK_FUNCTIONS
    kind, peer = ("mask_mod", "built-in option") if is_mask else ("score_mod", "plain attention")
    ours = functools.partial(make, shape)
    peers: dict[str, Maker] = {peer: functools.partial(ours, way="built in")}
    return BenchmarkCase(prefix + kind, shape, ours, peers, same_results=is_mask)


def on_cpu(seed: int, count: int) -> Iterator[BenchmarkCase]:
    """Yields the named shapes, and `count` random ones of each kind."""

    def drawn(draw: shapes.Draw, stream: int) -> list[Shape]:
        random = np.random.default_rng([seed, stream])
        return [draw(random) for _ in range(count)]

    for x in [*SHAPES, *drawn(shapes.draw_training, 0)]:
        yield _against_torch("plain", x)
        yield _against_torch("vmap", x, mapped=True, peer="flash")
        yield BenchmarkCase("jax.nn", x, _in_jax(x, True), {"jax.nn": _in_jax(x, True, "xla")})
        # torch's fused kernel has no gradient for a bias, and no dropout.
        yield _against_torch("bias", x.but(bias="learned"), mapped=True, peer="math")
    others = {
        "decoding": (shapes.DECODING, shapes.draw_decoding),
        "short": (shapes.SHORT, shapes.draw_short),
        "forward": (shapes.FORWARD, shapes.draw_forward),
        "wide heads": (shapes.WIDE_HEADS, shapes.draw_wide_heads),
    }
    for stream, (kind, (named, draw)) in enumerate(others.items(), start=1):
        yield from (_against_torch(kind, x) for x in [*named, *drawn(draw, stream)])

    scores = functools.partial(shapes.draw_function, names=SCORE_FUNCTIONS, causal=False)
    masks = functools.partial(shapes.draw_function, names=MASK_FUNCTIONS, causal=True)
    mapped = functools.partial(function_steps.step_of, device="cpu", mapped=True)
    for x in [*shapes.FUNCTIONS, *drawn(scores, 5), *drawn(masks, 6)]:
        yield (case := _with_function(x, mapped))
        if x.function in SCORE_FUNCTIONS:
            peers: dict[str, Maker] = {"torch": functools.partial(mapped, x, way="dense")}
            yield BenchmarkCase("dense bias", x, case.ours, peers)

    for x in (VIT, GPT2):
        yield _against_torch("dropout", x.but(dropout=0.1), mapped=True, peer="math")
    one_head = Shape("one head", 1, 8192, 1, 64, causal=True)
    yield _against_torch("one head", one_head)
    near = one_head.but(name="window 256", window=256)
    yield BenchmarkCase("window", near, _in_jax(near), {"causal": _in_jax(one_head)}, False)
    for dtype in ("bfloat16", "float16"):
        narrow = VIT.but(dtype=dtype)
        yield BenchmarkCase(dtype, narrow, _in_jax(narrow), {"float32": _in_jax(VIT)})
    bridge = functools.partial(steps.in_torch, VIT, "cpu")
    yield BenchmarkCase("bridge", VIT, bridge, {"the JAX call": _in_jax(VIT)})


def _torch(shape: Shape, device: str, mapped: bool, *backends: str) -> dict[str, Maker]:
    """Returns torch's back ends, each on both layouts."""
    layouts = {"contiguous": shape.but(contiguous=True), "transposed": shape}
    return {
        f"torch {name}, {layout}": functools.partial(steps.in_torch, x, device, mapped, name)
        for name, (layout, x) in itertools.product(backends, layouts.items())
    }


def _replayed(kind: str, shape: Shape, device: str, mapped: bool) -> BenchmarkCase:
    """Compares CUDA graphs, so that only the kernels are timed. On a CPU it uses no graphs."""

    def make(peer: str | None = None) -> steps.Step:
        step = steps.in_torch(shape, device, mapped, peer)
        return steps.Replay(step) if device == "cuda" else step

    peers: dict[str, Maker] = {f"torch {x}": functools.partial(make, x) for x in ("flash", "cuDNN")}
    return BenchmarkCase(kind, shape, make, peers)


def _functions_on_gpu(device: str, tiny: bool) -> Iterator[BenchmarkCase]:
    """FlexAttention raises under vmap(grad), so it is compared in an ordinary backward pass."""

    def replayed(shape: Shape, mapped: bool = True, way: str = "ours") -> steps.Step:
        step = function_steps.step_of(shape, device, mapped, way)
        return steps.Replay(step) if device == "cuda" else step

    sizes = {"batch": 3, "queries": 24, "heads": 2, "dim": 16} if tiny else {"heads": 32}
    chosen = [x.but(dtype="bfloat16", **sizes) for x in shapes.FUNCTIONS]
    yield from (_with_function(x, replayed, "flex ") for x in chosen)
    for x in chosen[:1] if tiny else chosen:  # Compiling the peer takes longest.
        ours = functools.partial(replayed, x, False)
        peers: dict[str, Maker] = {"FlexAttention": functools.partial(ours, "FlexAttention")}
        yield BenchmarkCase("flex", x, ours, peers)


def on_gpu(device: str = "cuda", tiny: bool = False) -> Iterator[BenchmarkCase]:
    """Yields the cases in order of importance, in case the time runs out."""
    models, long = SHAPES[:4], shapes.LONG
    sweep = [GPT2.but(name=f"{n} tokens", batch=32, queries=n) for n in (1024, 512, 256, 128, 64)]
    if tiny:
        models = long = [Shape("tiny", 3, 24, 2, 16, causal=True)]
        sweep = []
    backends = ("flash", "efficient", "cuDNN")

    for x in (x.but(dtype="bfloat16") for x in long):
        yield _replayed("replayed", x, device, mapped=False)
        yield _replayed("replayed vmap", x, device, mapped=True)
    yield from _functions_on_gpu(device, tiny)
    for x in (x.but(dtype="bfloat16") for x in models):
        bridge = functools.partial(steps.in_torch, x, device, False)
        yield BenchmarkCase("bridge, bfloat16", x, bridge, _torch(x, device, False, "flash"))
    for dtype in ("bfloat16", "float32"):
        for x in (x.but(dtype=dtype) for x in (*models, *sweep)):
            bridge = functools.partial(steps.in_torch, x, device, True)
            yield BenchmarkCase(f"vmap, {dtype}", x, bridge, _torch(x, device, True, *backends))
        for x in (x.but(dtype=dtype) for x in models):
            in_jax = functools.partial(steps.in_jax, x, device, False)
            jax_nn = {f"jax.nn {n}": functools.partial(in_jax, n) for n in ("cudnn", "xla")}
            yield BenchmarkCase(dtype, x, in_jax, _torch(x, device, False, *backends) | jax_nn)
