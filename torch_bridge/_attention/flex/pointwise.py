"""torch's elementwise functions, written in the few operations that the kernels have.

Each rule has the same derivative as torch's function, even at ties and kinks. A rule returns
NotImplemented for options that it does not support. A function without a rule can still be applied
to anything but the score, because torch then computes it as a term.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from jaxattn._score_functions.graph import Graph
from torch_bridge._compat.isolation import isolated


class Scalar:
    """Builds graph values with Python's operators. Operands share a dtype, or one is a number."""

    def __init__(self, graph: Graph, number: int) -> None:
        self.graph, self.number = graph, number
        self.dtype = str(graph.values[number].dtype)
        self.is_float = "float" in self.dtype

    def like(self, x: Any) -> "Scalar":
        """Returns `x` as a Scalar. A Python number becomes a constant of this one's dtype."""
        return x if type(x) is Scalar else Scalar(self.graph, self.graph.constant(x, self.dtype))

    def apply(self, op: str, *others: Any, dtype: str | None = None) -> "Scalar":
        args = (x.number for x in map(self.like, (self, *others)))
        return Scalar(self.graph, self.graph.apply(op, dtype or self.dtype, *args))

    def to(self, dtype: str) -> "Scalar":
        return self.apply("cast", dtype=dtype)

    def compare(self, op: str, other: Any) -> "Scalar":
        return self.apply(op, other, dtype="bool")

    def unless(self, condition: "Scalar", other: Any) -> "Scalar":
        """Returns `other` where `condition` is true, and this value elsewhere."""
        return condition.apply("where", self.like(other), self, dtype=self.dtype)

    @property
    def constant(self) -> Any:
        """The Python number if this is a constant, and otherwise None."""
        value = self.graph.values[self.number]
        return value.detail if value.op == "constant" else None

    def __add__(self, other: Any) -> "Scalar":
        return self.apply("add", other)

    def __sub__(self, other: Any) -> "Scalar":
        return self.apply("sub", other)

    def __mul__(self, other: Any) -> "Scalar":
        return self if self.like(other).constant == 1 else self.apply("mul", other)

    def __truediv__(self, other: Any) -> "Scalar":
        return self.apply("div", other)


def _divide(a: Scalar, b: Scalar, rounding_mode: str | None = None) -> Any:
    if rounding_mode and a.is_float:
        return NotImplemented
    return (a / b).unless(_rounds_up(a, b), a / b - 1) if rounding_mode == "floor" else a / b


def _remainder(a: Scalar, b: Scalar) -> Any:
    if a.is_float:
        return NotImplemented
    return (rest := a.apply("rem", b)).unless(_rounds_up(a, b), rest + b)


def _rounds_up(a: Scalar, b: Scalar) -> Scalar:
    """Whether the quotient, rounded towards zero, is above the true one."""
    rest = a.apply("rem", b)
    return rest.compare("ne", 0).apply(
        "and", rest.compare("lt", 0).apply("xor", b.compare("lt", 0))
    )


def _power(base: Scalar, exponent: Scalar) -> Any:
    n = exponent.constant
    if n is None and base.is_float and (base.constant or 0) > 0:
        return (exponent * math.log(base.constant)).apply("exp")
    if n in (0.5, -0.5, -1, -2) and base.is_float:
        root = base.apply("sqrt") if abs(n) == 0.5 else _power(base, base.like(-n))
        return root if n > 0 else base.like(1) / root
    return math.prod([base] * (int(n) - 1), start=base) if n in range(1, 9) else NotImplemented


def _clamp(x: Scalar, min: Any = None, max: Any = None) -> Any:
    for bound, beyond, nearest in ((min, "lt", "maximum"), (max, "gt", "minimum")):
        if bound is None:
            continue
        slope = _clamp_grad_at_bound(bound.constant is None) if x.is_float else 0.5
        if slope == 0.5:
            x = x.apply(nearest, bound)
        else:
            is_clamped = x.compare(beyond if slope else beyond.replace("t", "e"), bound)
            x = x.unless(is_clamped.apply("or", bound.compare("ne", bound)), bound)
    return x


@functools.cache
@isolated
def _clamp_grad_at_bound(is_tensor: bool) -> float:
    """Returns the derivative of `clamp` exactly at its bound, which depends on torch's version."""
    x = torch.zeros((), device="cpu", requires_grad=True)
    bound: Any = x.detach() if is_tensor else 0
    # Override any checkpoint's saved-tensor hooks, which would count the tensors saved here.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach):
        return float(torch.autograd.grad(x.clamp(min=bound), x)[0])


def _softplus(x: Scalar, beta: Any = 1, threshold: Any = 20) -> Scalar:
    is_linear = (x * beta).compare("gt", threshold)
    return ((x * beta).unless(is_linear, 0).apply("exp").apply("log1p") / beta).unless(is_linear, x)


def _log_sigmoid(x: Scalar) -> Scalar:
    is_negative, negated = x.compare("lt", 0), x.apply("neg")
    tail = negated.unless(is_negative, x).apply("exp").apply("log1p")
    return x.like(0).unless(is_negative, x) - tail


def _gelu(x: Scalar, approximate: str = "none") -> Any:
    if approximate != "tanh":
        return NotImplemented
    return x * ((x + x * x * x * 0.044715) * math.sqrt(8 / math.pi)).apply("sigmoid")


def _logical(op: str) -> Callable[..., Scalar]:
    """Drops a neutral operand, with which `and_masks` and `or_masks` begin."""

    def rule(a: Scalar, b: Scalar) -> Scalar:
        neutral = op == "and"
        return b if a.constant is neutral else a if b.constant is neutral else a.apply(op, b)

    return rule


def _primitive(op: str) -> Callable[..., Scalar]:
    return lambda x, *others: x.apply(op, *others)


def _comparison(op: str) -> Callable[..., Scalar]:
    return lambda a, b: a.compare(op, b)


COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
# Each rule gets its operands in the dtype of the computation, except for a condition.
RULES: dict[str, Callable[..., Any]] = {
    **{op: _primitive(op) for op in ("neg", "exp", "log", "log1p", "tanh", "sigmoid", "sqrt")},
    **{op: _comparison(op) for op in COMPARISONS},
    **{op: _logical(op) for op in ("and", "or", "xor")},
    "not": _primitive("not"),
    "add": lambda a, b, *, alpha=1: a + b * alpha,
    "sub": lambda a, b, *, alpha=1: a - b * alpha,
    "rsub": lambda a, b, *, alpha=1: b - a * alpha,
    "mul": lambda a, b: a * b,
    "div": _divide,
    "floor_divide": lambda a, b: _divide(a, b, "floor"),
    "remainder": _remainder,
    "fmod": lambda a, b: NotImplemented if a.is_float else a.apply("rem", b),
    "pow": _power,
    "square": lambda x: x * x,
    "reciprocal": lambda x: x.like(1) / x,
    "rsqrt": lambda x: x.like(1) / x.apply("sqrt"),
    "exp2": lambda x: (x * math.log(2)).apply("exp"),
    "log2": lambda x: x.apply("log") / math.log(2),
    "log10": lambda x: x.apply("log") / math.log(10),
    "abs": lambda x: x.apply("abs").unless(x.compare("eq", 0), 0) if x.is_float else x.apply("abs"),
    "sign": lambda x: x.compare("gt", 0).to(x.dtype) - x.compare("lt", 0).to(x.dtype),
    "minimum": lambda a, b: a.apply("minimum", b),
    "maximum": lambda a, b: a.apply("maximum", b),
    "clamp": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min),
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "relu": lambda x, inplace=False: x.unless(x.compare("le", 0), 0),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: x.unless(
        x.compare("le", 0), x * negative_slope
    ),
    "silu": lambda x, inplace=False: x * x.apply("sigmoid"),
    "softplus": _softplus,
    "logsigmoid": _log_sigmoid,
    "gelu": _gelu,
    "isnan": lambda x: x.compare("ne", x),
    "where": lambda condition, input, other: other.unless(condition, input),
    "where_method": lambda x, condition, other: other.unless(condition, x),
    "masked_fill": lambda x, mask, value: x.unless(mask, value),
    "detach": lambda x: x.apply("stop_gradient") if x.is_float else x,
}
# The position and the keyword of each function's boolean condition.
CONDITIONS = {
    "where": (0, "condition"),
    "where_method": (1, "condition"),
    "masked_fill": (1, "mask"),
}
# These ignore the values of their first argument. FILLS gives the fill value, and
# FILLS_WITH_ARGUMENT gives the position of the argument that holds it.
FILLS = {"zeros_like": 0, "ones_like": 1, "new_zeros": 0, "new_ones": 1}
FILLS_WITH_ARGUMENT = {"full_like": 1, "new_full": 2, "new_tensor": 1}
COPIES = ("cast", *FILLS, *FILLS_WITH_ARGUMENT)  # These use some argument only for its dtype.

_ALIASES = {
    "cast": "to type_as Tensor.float Tensor.double Tensor.half Tensor.bfloat16 Tensor.long "
    "Tensor.int Tensor.bool clone contiguous __pos__",
    "add": "__add__",
    "sub": "subtract __sub__",
    "mul": "multiply __mul__",
    "div": "divide true_divide __truediv__",
    "floor_divide": "__floordiv__",
    "remainder": "__mod__",
    "pow": "__pow__",
    "neg": "negative __neg__",
    "abs": "absolute __abs__",
    "minimum": "min",
    "maximum": "max",
    "clamp": "clip",
    "sigmoid": "expit",
    "and": "bitwise_and __and__",
    "or": "bitwise_or __or__",
    "xor": "bitwise_xor __xor__",
    "not": "bitwise_not __invert__",
    "lt": "less __lt__",
    "le": "less_equal __le__",
    "gt": "greater __gt__",
    "ge": "greater_equal __ge__",
    "eq": "__eq__",
    "ne": "not_equal __ne__",
}
_OTHERS = """logical_and logical_or logical_xor logical_not floor ceil round trunc frac sin cos tan
    asin acos atan atan2 sinh cosh asinh erf expm1 hypot lerp addcmul isinf isfinite nan_to_num elu
    hardtanh logaddexp __lshift__ __rshift__ bitwise_left_shift bitwise_right_shift"""


def _functions(name: str) -> list[Any]:
    owner, _, name = name.rpartition(".")
    is_operator = name.startswith("__")
    modules = [
        torch.Tensor,
        *([] if owner else [operator] if is_operator else [torch, F, torch.special]),
    ]
    return [x for module in modules if callable(x := getattr(module, name, None))]


# Maps each elementwise function of torch's to its name here. All of them broadcast, so one call
# computes a term for all positions.
NAMES: dict[Any, str] = {
    func: name
    for name in (*RULES, *COPIES, *_OTHERS.split())
    for alias in (name, *_ALIASES.get(name, "").split())
    for func in _functions(alias)
} | {torch.Tensor.where: "where_method"}
