"""The attention calls that the benchmark times: those of known models, and random ones."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

_DOCUMENTS = 8  # In each example, under the "documents" mask function.


@dataclasses.dataclass(frozen=True)
class Shape:
    """The sizes and options of one attention call."""

    name: str
    batch: int
    queries: int
    heads: int
    dim: int
    keys: int = 0  # As many as the queries, unless given.
    key_heads: int = 0
    causal: bool = False
    padded: bool = False  # Each example has from half to all of the keys.
    bias: str | None = None  # "fixed" or "learned", and shared by the examples.
    function: str | None = None  # A score or mask function, by its name in function_steps.py.
    window: int | None = None
    dropout: float = 0.0
    dtype: str = "float32"
    forward_only: bool = False
    contiguous: bool = False  # torch's tensors are otherwise transposed from [B, T, H, D].
    random: bool = False  # It was drawn from a seed, so nobody has tuned for it.

    def but(self, **changes: Any) -> "Shape":
        return dataclasses.replace(self, **changes)

    def __str__(self) -> str:
        return f"{self.name} [{self.batch},{self.queries},{self.heads},{self.dim}]"

    @property
    def lengths(self) -> Any:
        keys = self.keys or self.queries
        return np.linspace(keys, keys // 2 if self.padded else keys, self.batch).astype(np.int32)

    @property
    def prefix_lengths(self) -> Any:
        """Each example's prefix under the "prefix-LM" mask function, which all queries see."""
        return np.random.default_rng(0).integers(self.queries // 2, size=self.batch, dtype=np.int32)

    @property
    def document_ids(self) -> Any:
        """Each token's document under the "documents" mask function, as [batch, length]."""
        order = np.random.default_rng(0).random((self.batch, self.queries)).argsort(-1)
        return np.cumsum(order < _DOCUMENTS - 1, -1, dtype=np.int32)

    @property
    def visible_scores(self) -> float:
        """The scores of one head that no mask hides, in all examples.

        As in FlashAttention's benchmarks, a causal mask leaves half, so its diagonal counts half.
        """
        if self.function == "documents":
            return sum(int(np.square(np.bincount(ids)).sum()) for ids in self.document_ids) / 2
        scores = int(self.lengths.sum()) * self.queries / (2 if self.causal else 1)
        if self.function == "prefix-LM":
            scores += sum(math.comb(length, 2) for length in self.prefix_lengths)
        if self.window:
            scores -= self.batch * math.comb(max(self.queries - self.window + 1, 0), 2)
        return scores

    @property
    def flops(self) -> float:
        """The floating-point operations that a step needs for its visible scores."""
        return (4 if self.forward_only else 14) * self.heads * self.dim * self.visible_scores

    @property
    def bytes_moved(self) -> int:
        """The memory traffic of a step that reads or writes each tensor once in each pass."""
        queries = self.batch * self.queries * self.heads
        keys = int(self.lengths.sum()) * (self.key_heads or self.heads)
        width = 4 if self.dtype == "float32" else 2
        return (2 if self.forward_only else 6) * (queries + keys) * self.dim * width

    def inputs(self) -> dict[str, Any]:
        """Returns arrays of [batch, length, heads, dim], and a bias of [1, heads, T, S]."""
        keys = self.keys or self.queries
        like_query = (self.batch, self.queries, self.heads, self.dim)
        like_key = (self.batch, keys, self.key_heads or self.heads, self.dim)
        shapes = {"query": like_query, "key": like_key, "value": like_key}
        if not self.forward_only:
            shapes["out_grad"] = like_query
        if self.bias:
            shapes["bias"] = (1, self.heads, self.queries, keys)
        return {name: _normal(x, seed) for seed, (name, x) in enumerate(shapes.items())}


@functools.lru_cache(5)  # One shape's inputs serve all its contenders.
def _normal(shape: tuple[int, ...], seed: int) -> Any:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


VIT = Shape("ViT-B", 16, 197, 12, 64)
GPT2 = Shape("GPT-2", 4, 1024, 12, 64, causal=True)
SHAPES = [
    VIT,
    GPT2,
    Shape("long", 1, 4096, 8, 64, causal=True),
    Shape("wide", 2, 1024, 8, 128),
    Shape("BERT-128", 32, 128, 12, 64, padded=True),
    Shape("BERT-512", 4, 512, 12, 64, padded=True),
    Shape("T5", 4, 512, 8, 64, bias="fixed"),
    Shape("Llama", 2, 1024, 16, 128, key_heads=4, causal=True),
    Shape("UNet", 4, 4096, 8, 40, keys=77),
]
_DECODING = Shape("", 1, 1, 0, 0, forward_only=True, contiguous=True)
DECODING = [
    _DECODING.but(name="GPT-2, 1000 keys", heads=12, dim=64, keys=1000),
    _DECODING.but(name="Whisper, 1500 keys", batch=8, heads=12, dim=64, keys=1500),
    _DECODING.but(name="Llama, 4096 keys", batch=2, heads=32, key_heads=8, dim=128, keys=4096),
    _DECODING.but(name="Gemma, 2048 keys", heads=8, key_heads=1, dim=256, keys=2048),
]
SHORT = [
    Shape("ViT, 32 pixels", 256, 17, 6, 64),
    Shape("BERT-24", 128, 24, 12, 64, padded=True),
    Shape("small GPT", 256, 30, 8, 32, causal=True),
]
FORWARD = [x.but(forward_only=True) for x in (VIT, GPT2, SHAPES[3])]
WIDE_HEADS = [Shape("Gemma", 1, 1024, 8, 256, causal=True), Shape("dim 192", 2, 512, 8, 192)]
_WITH_FUNCTION = Shape("", 4, 4096, 8, 64)
FUNCTIONS = [
    _WITH_FUNCTION.but(name=name, function=name, causal=name != "table")
    for name in ("table", "ALiBi", "prefix-LM", "documents")
]
# Each takes about 2 ms or more even at an H100's peak, so the cost of a launch is negligible.
LONG = [
    Shape("video", 4, 4096, 32, 64),
    Shape("GPT", 2, 8192, 32, 64, causal=True),
    Shape("DiT", 4, 4096, 16, 128),
    Shape("Llama", 2, 8192, 16, 128, key_heads=4, causal=True),
]

Draw = Callable[[np.random.Generator], Shape]


def draw_training(random: np.random.Generator, dims: range = range(64, 129, 8)) -> Shape:
    """Returns 250 to 2,500 tokens, with as many heads and examples as make about 8 GFLOP."""
    tokens, dim = _log_uniform(random, 250, 2500), int(random.choice(dims))
    batch = int(random.integers(2, 5)) if tokens < 1000 else 2
    heads = 2 * int(np.clip(8e9 / (14 * tokens**2 * dim * batch * 2), 1, 8))
    shape = Shape("", batch, tokens, heads, dim, causal=bool(random.integers(2)))
    return _vary(random, shape, groups=(1, 1, 1, 2))


def draw_forward(random: np.random.Generator) -> Shape:
    return draw_training(random).but(forward_only=True)


def draw_wide_heads(random: np.random.Generator) -> Shape:
    return draw_training(random, dims=range(192, 257, 64))


def draw_function(random: np.random.Generator, names: tuple[str, ...], causal: bool) -> Shape:
    """Returns a shape with one of these functions. Unless `causal` is set, half are causal."""
    shape, name = draw_training(random), str(random.choice(names))
    return shape.but(name=f"{name}, {shape.name}", function=name, causal=causal or shape.causal)


def draw_decoding(random: np.random.Generator) -> Shape:
    batch, keys = _log_uniform(random, 1, 8), _log_uniform(random, 1000, 4000)
    heads, dim = int(random.choice([8, 12, 16, 32])), int(random.choice([64, 80, 96, 128]))
    shape = _DECODING.but(batch=batch, keys=keys, heads=heads, dim=dim)
    return _vary(random, shape, groups=(1, 1, 4))


def draw_short(random: np.random.Generator) -> Shape:
    batch, tokens = _log_uniform(random, 64, 256), int(random.integers(17, 31))
    heads, dim = int(random.choice([4, 6, 8, 12])), int(random.choice([32, 48, 64, 96]))
    shape = Shape("", batch, tokens, heads, dim, causal=bool(random.integers(2)))
    return _vary(random, shape, groups=(1,))


def _log_uniform(random: np.random.Generator, low: int, high: int) -> int:
    return round(low * (high / low) ** random.random())


def _vary(random: np.random.Generator, shape: Shape, groups: tuple[int, ...]) -> Shape:
    """Draws a layout and a number of heads per key head, and names the shape after its options."""
    group, contiguous = int(random.choice(groups)), bool(random.integers(2))
    words = {
        "random": True,
        f"{shape.keys} keys": shape.keys,
        "causal": shape.causal,
        f"GQA {group}": group > 1,
        "contiguous": contiguous,
    }
    return shape.but(
        name=", ".join(word for word, applies in words.items() if applies),
        key_heads=shape.heads // group if group > 1 else 0,
        contiguous=contiguous,
        random=True,
    )
