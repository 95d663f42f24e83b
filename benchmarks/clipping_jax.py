"""What `jaxattn.clipped_grad_sum` costs on Flax transformers, beside an ordinary gradient.

Memory is what the compiled program allocates: its temporaries and its results.
"""

import argparse
import dataclasses
import functools
import statistics
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import jax_privacy
import numpy as np
import optax
from flax import traverse_util
from measure import Ratio, take_turns

import jaxattn

MAX_GRAD_NORM = 1.0
ORDINARY = "value_and_grad"
CLIPPERS = ("vmap", "clipped_grad_sum", "microbatches", "jax-privacy")  # The reference is first.
NO_LOGITS = " without logits"  # Ends the name of a contender whose loss calls linear_cross_entropy.
MODELS = ("unrolled", "scan", "checkpointing", "lora", "convolutions", "tied-head", "frozen-head")
# Of the sum's norm. The peers round each example's gradient to the activations' dtype.
TOLERANCES = {"float32": 1e-4, "bfloat16": 3e-2}


@dataclasses.dataclass(frozen=True)
class Settings:
    layers: int
    width: int
    vocabulary: int
    dtype: str  # Of the activations. The weights are float32.
    scan: bool = False
    checkpointing: bool = False
    lora_rank: int = 0


class Block(nn.Module):
    """A layer of BERT, with adapters on every linear map if there is a rank."""

    settings: Settings

    @nn.compact
    def __call__(self, x: jax.Array, _: None = None) -> tuple[jax.Array, None]:
        width, dtype, rank = self.settings.width, self.settings.dtype, self.settings.lora_rank

        def dense(name: str, x: jax.Array, size: int = width) -> jax.Array:
            out = nn.Dense(size, dtype=dtype, name=name)(x)
            if not rank:
                return out
            adapter = functools.partial(nn.Dense, use_bias=False, dtype=dtype)
            return out + adapter(size, name=f"lora_b_{name}")(
                adapter(rank, name=f"lora_a_{name}")(x)
            )

        q, k, v = (dense(name, x).reshape(*x.shape[:2], -1, 64) for name in "qkv")
        attended = jaxattn.dot_product_attention(q, k, v).reshape(x.shape)
        x = nn.LayerNorm(dtype=dtype)(x + dense("out", attended))
        x += dense("down", nn.gelu(dense("up", x, 4 * width)))
        return nn.LayerNorm(dtype=dtype)(x), None


class Transformer(nn.Module):
    """Tokens have an embedding to which the head is tied. Images have a convolutional stem.

    It returns the head's input and weight.
    """

    settings: Settings

    @nn.compact
    def __call__(self, inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
        settings, width, dtype = self.settings, self.settings.width, self.settings.dtype
        embedding = nn.Embed(settings.vocabulary, width, dtype=dtype)
        if inputs.ndim == 2:
            x = embedding(inputs)
        else:
            x = inputs
            for features in width // 4, width // 2, width:
                x = nn.gelu(nn.Conv(features, (3, 3), strides=2, dtype=dtype)(x))
            x = x.reshape(len(x), -1, width)
        x += nn.Embed(x.shape[1], width, dtype=dtype)(jnp.arange(x.shape[1])[None])
        block: Any = nn.remat(Block) if settings.checkpointing else Block
        if settings.scan:
            axes: dict[str, Any] = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            x, _ = nn.scan(block, length=settings.layers, **axes)(settings)(x, None)
        else:
            for _ in range(settings.layers):
                x, _ = block(settings)(x)
        return x if inputs.ndim == 2 else x.mean(1), embedding.embedding.astype(dtype)


class Case(NamedTuple):
    settings: Settings
    shape: tuple[int, ...]  # Of the batch of tokens or images.
    clippers: tuple[str, ...] = CLIPPERS[:2]
    microbatch_size: int = 1
    without_logits: tuple[str, ...] = ()  # The contenders that also run with linear_cross_entropy.


def cases(arguments: argparse.Namespace) -> dict[str, Case]:
    base = Settings(arguments.layers, arguments.width, arguments.vocabulary, arguments.dtype)
    size, shape = arguments.batch_size, (arguments.batch_size, arguments.tokens)
    narrow = Settings(2, 64, 512, arguments.dtype, scan=True, checkpointing=True)
    scanned = dataclasses.replace(base, scan=True)
    wordy, ours = Settings(2, 64, arguments.large_vocabulary, arguments.dtype), CLIPPERS[1]
    large_head = Case(wordy, (8, 256), (ours,), without_logits=(ORDINARY, ours))
    return {
        "unrolled": Case(base, shape, CLIPPERS, arguments.microbatch_size),
        "scan": Case(scanned, shape),
        "checkpointing": Case(narrow, (4, 4096), ("clipped_grad_sum", "microbatches")),
        "lora": Case(dataclasses.replace(scanned, lora_rank=8), shape),
        "convolutions": Case(dataclasses.replace(scanned, vocabulary=100), (size, 64, 64, 3)),
        "tied-head": large_head,
        "frozen-head": large_head._replace(settings=dataclasses.replace(wordy, lora_rank=8)),
    }


def contenders(loss: Callable[..., jax.Array], microbatch_size: int) -> dict[str, Any]:
    """Each maps the parameters and the batch to gradients."""

    def ours(params: Any, batch: Any, **options: Any) -> Any:
        return jaxattn.clipped_grad_sum(
            loss, params, batch, max_grad_norm=MAX_GRAD_NORM, **options
        ).grads

    def clip_whole_gradients(params: Any, batch: Any) -> Any:
        grads = jax.vmap(jax.grad(loss), (None, 0))(
            params, jax.tree.map(lambda x: x[:, None], batch)
        )
        weights = jnp.minimum(1, MAX_GRAD_NORM / jax.vmap(optax.tree.norm)(grads))
        return jax.tree.map(lambda g: jnp.tensordot(weights, g, 1), grads)

    return {
        ORDINARY: jax.value_and_grad(loss),
        "vmap": clip_whole_gradients,
        "clipped_grad_sum": ours,
        "microbatches": functools.partial(ours, microbatch_size=microbatch_size),
        # Its best setting: on the CPU, a whole batch at once takes it 60 times as long.
        "jax-privacy": jax_privacy.clipped_grad(
            loss, l2_clip_norm=MAX_GRAD_NORM, microbatch_size=1
        ).fun,
    }


@jax.jit
def relative_error(grads: Any, expected: Any) -> jax.Array:
    return optax.tree.norm(optax.tree.sub(grads, expected)) / optax.tree.norm(expected)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=MODELS, help="some have fixed sizes")
    add("--layers", type=int, default=3, help="transformer blocks")
    add("--width", type=int, default=256, help="a multiple of 64")
    add("--vocabulary", type=int, default=4096, help="rows of the tied embedding")
    add("--large-vocabulary", type=int, default=100_000, help="for tied-head and frozen-head")
    add("--tokens", type=int, default=64, help="per example")
    add("--dtype", choices=TOLERANCES, default="float32", help="of the activations")
    add("--batch-size", type=int, default=16, help="examples")
    add("--microbatch-size", type=int, default=4, help="for the unrolled model's microbatched row")
    add("--rounds", type=int, default=3, help="timed calls of each contender, at least 2")
    add("--only", nargs="+", choices=CLIPPERS, default=CLIPPERS, help="the clippers to run")
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error("--rounds must be at least 2")
    return arguments


def check_agreement(steps: Mapping[str, Callable[[], Any]], tolerance: float) -> None:
    """Runs every clipper once, which also warms it up."""
    names = [name for name in steps if name.removesuffix(NO_LOGITS) in CLIPPERS]
    results = [steps[name]() for name in names]
    for name, grads in zip(names[1:], results[1:], strict=True):
        if not (error := float(relative_error(grads, results[0]))) < tolerance:
            raise SystemExit(f"{name} differs from {names[0]} by {error:.0e} of the sum's norm")


def prepare(case: Case) -> tuple[Callable[..., jax.Array], tuple[Any, Any, Any]]:
    """Returns `loss(has_logits, frozen, trained, batch)`, and random values for the last three."""
    model, rng, classes = (
        Transformer(case.settings),
        np.random.default_rng(0),
        case.settings.vocabulary,
    )
    if len(case.shape) == 2:
        inputs, labels = rng.integers(classes, size=(2, *case.shape))
    else:
        inputs, labels = rng.standard_normal(case.shape), rng.integers(classes, size=case.shape[0])
    batch = jnp.asarray(inputs), jnp.asarray(labels)
    frozen: dict[str, jax.Array] = {}
    trained: dict[str, jax.Array] = {}
    shapes = jax.eval_shape(model.init, jax.random.key(0), batch[0])
    for name, x in traverse_util.flatten_dict(shapes, sep="/").items():
        value = name.endswith("scale") + 0.03 * rng.standard_normal(x.shape, np.float32)
        is_trained = "lora" in name or not case.settings.lora_rank
        (trained if is_trained else frozen)[name] = jnp.asarray(value)

    def loss(has_logits: bool, frozen: Any, trained: Any, batch: Any) -> jax.Array:
        params = traverse_util.unflatten_dict(frozen | trained, sep="/")
        hidden, weight = map(jnp.asarray, model.apply(params, batch[0]))
        if not has_logits:
            return jaxattn.linear_cross_entropy(hidden, weight, batch[1]).mean()
        logits = (hidden @ weight.T).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    return loss, (frozen, trained, batch)


def print_rows(model: str, case: Case, arguments: argparse.Namespace) -> None:
    loss, inputs = prepare(case)

    def compiled(name: str) -> Any:
        def step(frozen: Any, *rest: Any) -> Any:
            bound = functools.partial(loss, not name.endswith(NO_LOGITS), frozen)
            return contenders(bound, case.microbatch_size)[name.removesuffix(NO_LOGITS)](*rest)

        return jax.jit(step).lower(*inputs).compile()

    def run(program: Callable[..., Any]) -> Any:
        return jax.block_until_ready(program(*inputs))

    names = [ORDINARY, *(name for name in case.clippers if name in arguments.only)]
    names += [name + NO_LOGITS for name in case.without_logits if name in names]
    programs = {name: compiled(name) for name in names}
    steps = {name: functools.partial(run, program) for name, program in programs.items()}
    for name in {ORDINARY, ORDINARY + NO_LOGITS} & steps.keys():
        steps[name]()
    check_agreement(steps, TOLERANCES[arguments.dtype])
    times = take_turns(steps, arguments.rounds)
    analyses = {name: program.memory_analysis() for name, program in programs.items()}
    peaks = {k: (x.temp_size_in_bytes + x.output_size_in_bytes) / 1e6 for k, x in analyses.items()}
    title = f"{model}, {optax.tree.size(inputs[1]) / 1e6:.1f}M trained, batch {case.shape}"
    for name in names:
        label = f"microbatches of {case.microbatch_size}" if name == "microbatches" else name
        time = f"{statistics.median(times[name]):.2f} | {Ratio.of(times[name], times[ORDINARY])}"
        memory = f"{peaks[name]:.0f} | {peaks[name] / peaks[ORDINARY]:.2f}"
        print(f"| {title if name == ORDINARY else ''} | {label} | {time} | {memory} |", flush=True)


def main() -> None:
    arguments = parse_arguments()
    print(f"On {jax.devices()[0].device_kind}, with {arguments.dtype} activations")
    print("| Model | | Seconds | Ratio (quartiles) | MB | Ratio |\n" + "|---" * 6 + "|")
    for model in arguments.models:
        print_rows(model, cases(arguments)[model], arguments)


if __name__ == "__main__":
    main()
