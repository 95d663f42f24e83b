"""DP-SGD on a Flax vision transformer, trained from scratch on scikit-learn's digits.

The digits are those of Alpaydin and Kaynak.
"""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import experiment
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization
from sklearn import datasets

import jaxattn
from jaxattn import dp

HELD_OUT, CLASSES, EVALUATIONS = 360, 10, 10
# A resumed run may change these flags. The others decide the model or the accounting.
CHANGEABLE_FLAGS = ("seed", "output", "resume", "microbatch_size")

Digits = tuple[Any, Any]  # Images [examples, 8, 8] and labels [examples].


class VisionTransformer(nn.Module):
    width: int
    layers: int

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        patches = [images[:, i : i + 4, j : j + 4] for i in (0, 2, 4) for j in (0, 2, 4)]
        x = nn.Dense(self.width)(jnp.stack(patches, 1).reshape(len(images), len(patches), -1))
        x += self.param("positions", nn.initializers.normal(1.0), (1, *x.shape[1:]))
        for _ in range(self.layers):
            attention = nn.MultiHeadAttention(4, attention_fn=jaxattn.flax.attention_fn)
            x += attention(nn.LayerNorm()(x))
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(2 * self.width)(nn.LayerNorm()(x))))
        head = nn.Dense(CLASSES, kernel_init=nn.initializers.zeros)
        return head(nn.LayerNorm()(x).reshape(len(images), -1))


def load_digits() -> tuple[Digits, Digits]:
    """The training and held-out sets. The scaling is constant, as a fitted one would leak data."""
    digits = datasets.load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = (digits.images[order] / 6 - 0.8).astype(np.float32), digits.target[order]
    return (images[HELD_OUT:], labels[HELD_OUT:]), (images[:HELD_OUT], labels[:HELD_OUT])


def initialisation_key(seed: int | None) -> jax.Array:
    words = np.random.SeedSequence(seed, spawn_key=(0,)).generate_state(2)
    return jax.random.wrap_key_data(jnp.asarray(words), impl="threefry2x32")


def make_engine(
    data: Digits, arguments: argparse.Namespace, steps: int, saved: dict[str, Any] | None
) -> Any:
    if saved and not saved.get("engine"):
        from dp_flax_earlier import EarlierEngine

        return EarlierEngine(data, arguments, saved, steps)
    noise = {"target_epsilon": arguments.epsilon, "target_delta": arguments.delta, "steps": steps}
    engine = dp.PrivacyEngine(
        data,
        batch_size=arguments.batch_size,
        max_grad_norm=arguments.max_grad_norm,
        microbatch_size=arguments.microbatch_size,
        accountant=arguments.accountant,
        seed=arguments.seed,
        **({"noise_multiplier": saved["noise_multiplier"]} if saved else noise),
    )
    if saved:
        engine.load_state_dict(saved["engine"])
    return engine


def save_checkpoint(path: Path, contents: dict[str, Any]) -> None:
    """Writes to a temporary file first, so an interrupted save keeps the previous checkpoint."""
    partial = path.with_suffix(".partial")
    partial.write_bytes(serialization.msgpack_serialize(contents))
    partial.replace(path)


def load_checkpoint(path: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Refuses a checkpoint with other settings, because its noise would miss the target epsilon."""
    try:
        contents = serialization.msgpack_restore(path.read_bytes())
        saved = contents["settings"]
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise SystemExit(f"cannot resume from {path}: {error}") from None
    for name, value in settings.items():
        if saved.get(name) != value:
            flag = "--" + name.replace("_", "-")
            raise SystemExit(f"cannot resume with {flag}={value}: {path} has {saved.get(name)}")
    return contents


def parse_arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = experiment.argument_parser("dp_flax", __doc__)
    add, count = parser.add_argument, experiment.positive(int)
    add("--width", type=count, default=64, help="a multiple of 4")
    add("--layers", type=count, default=2, help="transformer blocks")
    add("--accountant", choices=("pld", "rdp"), default="pld", help="pld is the tighter one")
    add("--resume", action="store_true", help="continue from the checkpoint in --output")
    parser.set_defaults(epochs=60, batch_size=256, microbatch_size=64, learning_rate=3e-3)
    arguments = parser.parse_args(words)
    if arguments.width % 4:
        parser.error(f"--width must be a multiple of the 4 heads, got {arguments.width}")
    return arguments


def main(words: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(words)
    data, held_out = load_digits()
    if arguments.batch_size > (examples := len(data[1])):
        raise SystemExit(f"--batch-size must be at most the {examples} training examples")
    checkpoint = arguments.output / "checkpoint.msgpack"
    settings = {name: x for name, x in vars(arguments).items() if name not in CHANGEABLE_FLAGS}
    saved = load_checkpoint(checkpoint, settings) if arguments.resume else None
    rate = arguments.batch_size / examples
    steps = math.ceil(arguments.epochs / rate)
    engine = make_engine(data, arguments, steps, saved)

    model = VisionTransformer(arguments.width, arguments.layers)
    optimizer = optax.adam(optax.cosine_decay_schedule(arguments.learning_rate, steps))

    @jax.jit  # The engine traces the loss in every step, which this makes quick.
    def loss(params: Any, batch: Digits) -> jax.Array:
        logits = jnp.asarray(model.apply(params, batch[0]))
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    @jax.jit
    def update(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    @jax.jit
    def accuracy(params: Any, batch: Digits) -> jax.Array:
        return (jnp.asarray(model.apply(params, batch[0])).argmax(-1) == batch[1]).mean()

    params = jax.jit(model.init)(initialisation_key(arguments.seed), np.zeros_like(data[0][:1]))
    state = jax.jit(optimizer.init)(params)
    facts = {"noise_multiplier": engine.noise_multiplier, "sample_rate": rate, "steps": steps}
    record = experiment.Record(arguments, "accuracy", **facts)

    def report() -> None:
        epsilon = engine.get_epsilon(arguments.delta)
        record.add(engine.steps_taken, epsilon, float(accuracy(params, held_out)))

    if saved:
        params, state = serialization.from_state_dict((params, state), saved["training"])
        record.points += saved["earlier_points"]
        report()
    remaining = range(engine.steps_taken + 1, steps + 1)
    for step in record.progress(remaining, len(remaining), "training"):
        params, state = update(params, state, engine.noisy_grads(loss, params))
        if step % math.ceil(steps / EVALUATIONS) == 0 or step == steps:
            # This holds no seed, key or generator. It is saved before the step is reported, so that
            # a resumed run's epsilon counts every step whose result was shown.
            contents = {
                "settings": settings,
                "noise_multiplier": engine.noise_multiplier,
                "step": step,
                "engine": engine.state_dict(),
                "training": serialization.to_state_dict((params, state)),
                "earlier_points": record.points,
            }
            save_checkpoint(checkpoint, contents)
            report()


if __name__ == "__main__":
    main()
