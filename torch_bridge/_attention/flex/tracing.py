"""Traces score and mask functions by running them on symbols, which record each torch call.

Recording takes a few microseconds per torch call, so a function is traced again every time, and its
captured values are always current. torch.compile runs this same code, and guards what the function
reads.
"""

import functools
import numbers
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from torch_bridge._attention.flex import tape
from torch_bridge._attention.flex.tape import Argument, Call, Tape, Untraceable
from torch_bridge._attention.steps import accumulator_dtype
from torch_bridge._compat.unseen_calls import autograd_progress, handles_in_place_operator

_CONSTANTS = (str, torch.dtype, torch.device, torch.memory_format, torch.layout)
_ARITHMETIC = "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul"
_REFLECTED = {getattr(torch.Tensor, f"__r{name}__"): f"__{name}__" for name in _ARITHMETIC.split()}


class BranchError(TypeError):
    """A function branches in Python on its arguments, so not even the fallback can run it."""


def trace(
    score_mod: Any, mask_mod: Any, dtype: torch.dtype, device: torch.device
) -> tuple[Tape, list[Any]]:
    """Returns the tape of both functions, and the tensors and numbers that they capture."""
    recorder = _Recorder(accumulator_dtype(dtype), device)
    score = None if score_mod is None else recorder.run(score_mod, tape.SCORE)
    mask = None if mask_mod is None else recorder.run(mask_mod, tape.BATCH)
    return Tape(tuple(recorder.calls), score, mask), recorder.captured


class _Recorder(TorchFunctionMode):
    """Records the calls on symbols. Only calls without symbols run, and reach outer modes."""

    def __init__(self, score_dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.captured: list[Any] = []
        self.score_dtype, self.device = score_dtype, device
        self.has_grad, self.progress = torch.is_grad_enabled(), autograd_progress()

    def run(self, function: Callable[..., Any], first_argument: int) -> Argument:
        with self:
            result = function(*[Symbol(self, n) for n in range(first_argument, tape.ARGUMENTS)])
        self.require_no_custom_function()
        return self.argument(result)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _has_symbol(args) or _has_symbol(tuple(kwargs.values())):
            if _writes(func) or kwargs.get("inplace") or kwargs.get("out") is not None:
                raise Untraceable("it writes into a tensor")
            # torch.compile turns `symbol / tensor` into `tensor.__rtruediv__(symbol)`.
            if name := _unreflected_name(func):
                func, args = getattr(operator, name), args[::-1]
            symbol = self.record(func, args, kwargs)
            if not torch.compiler.is_dynamo_compiling():
                return symbol
            if func is torch.Tensor.matmul and (symbol.ndim or args[0].ndim > 1):
                raise Untraceable("torch.compile may have swapped the sides of @; use torch.matmul")
            if handles_in_place_operator():
                return (args[0] if type(args[0]) is Symbol else args[1]).assign(symbol)
            return symbol
        self.require_no_custom_function()
        result = func(*args, **kwargs)
        self.progress = autograd_progress()
        return result

    def require_no_custom_function(self) -> None:
        """Refuses an autograd.Function: the tape would record its forward and lose its backward."""
        if autograd_progress() != self.progress:
            raise Untraceable("it calls an autograd.Function")

    def record(self, func: Any, args: Any, kwargs: Any = None) -> "Symbol":
        keywords = tuple([(name, self.argument(x)) for name, x in kwargs.items()]) if kwargs else ()
        self.calls.append((func, tuple([self.argument(x) for x in args]), keywords))
        if self.has_grad and not torch.is_grad_enabled():
            self.calls.append((torch.Tensor.detach, (len(self.calls) + tape.ARGUMENTS - 1,), ()))
        return Symbol(self, len(self.calls) + tape.ARGUMENTS - 1)

    def argument(self, x: Any) -> Argument:
        if type(x) is Symbol:
            if x.recorder is not self:
                raise Untraceable("it reuses a traced value from an earlier call")
            return x.number
        if isinstance(x, (int, float, torch.Tensor, torch.SymInt, torch.SymFloat)):
            self.captured.append(x)
            return -len(self.captured)
        if isinstance(x, (tuple, list)):
            return "tuple" if isinstance(x, tuple) else "list", *[self.argument(y) for y in x]
        if isinstance(x, slice):
            return "slice", self.argument(x.start), self.argument(x.stop), self.argument(x.step)
        if x is None or x is ... or isinstance(x, _CONSTANTS):
            return "constant", x
        if isinstance(x, numbers.Real):  # A NumPy scalar.
            return self.argument(int(x) if isinstance(x, numbers.Integral) else float(x))
        raise Untraceable(f"it passes a {type(x).__name__} to torch")

    def type_of(self, number: int, with_sizes: bool) -> tuple[torch.dtype, tuple[int, ...]]:
        if number < tape.ARGUMENTS:
            return self.score_dtype if number == tape.SCORE else torch.int32, ()
        calls = tuple(self.calls)
        if with_sizes or needs_sizes(calls):
            signature = tape.signature_of(self.captured, True)
        else:  # torch.compile may have made a number symbolic, and its value does not matter.
            items = [x if isinstance(x, torch.Tensor) else type(x)(1) for x in self.captured]
            signature = tape.signature_of(items, False)
        dtype, *shape = _type_of(calls, signature, self.score_dtype, number).split()
        return getattr(torch, dtype), tuple([int(n) for n in shape])


@torch.compiler.assume_constant_result
def _unreflected_name(func: Any) -> str:
    return _REFLECTED.get(func, "")


@torch.compiler.assume_constant_result
def _writes(func: Any) -> bool:
    name = getattr(func, "__name__", "").partition(".")[0]
    return name.startswith(("__i", "__set")) if name.endswith("__") else name.endswith("_")


@torch.compiler.assume_constant_result
def needs_sizes(calls: tuple[Call, ...]) -> bool:
    return tape.needs_sizes(calls)


@torch.compiler.assume_constant_result
def _type_of(calls: Any, signature: Any, score: torch.dtype, number: int) -> str:
    """Returns the dtype and the shape as a string, because torch.compile fails on a tuple here."""
    dtype, shape = _types(calls, signature, score)(number)
    return " ".join([str(dtype).removeprefix("torch."), *map(str, shape)])


_types = functools.lru_cache(256)(tape.Types)


def _has_symbol(items: Any) -> bool:
    for x in items:  # noqa: SIM110 (a generator is slower)
        if type(x) is Symbol or (isinstance(x, (tuple, list)) and _has_symbol(x)):
            return True
    return False


class Symbol:
    """Stands for a tensor while a function is traced. It has a tensor's operators and methods."""

    __array_ufunc__ = None  # So that NumPy's scalars defer to its operators.

    def __init__(self, recorder: _Recorder, number: int) -> None:
        self.recorder, self.number = recorder, number

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Lets torch's functions accept a symbol. During a trace, the recorder handles the call."""
        raise Untraceable("a value from within the function is used outside of it")

    @property
    def dtype(self) -> torch.dtype:
        return self.recorder.type_of(self.number, False)[0]

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.recorder.type_of(self.number, self.ndim > 0)[1])

    @property
    def ndim(self) -> int:
        return len(self.recorder.type_of(self.number, False)[1])

    @property
    def device(self) -> torch.device:
        return self.recorder.device

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def to(self, *args: Any, dtype: Any = None, device: Any = None, **_: Any) -> "Symbol":
        """Records only a change of dtype, because every value is on the query's device."""
        for x in args:
            if isinstance(x, (Symbol, torch.Tensor)):
                return self.recorder.record(torch.Tensor.type_as, (self, x))
            dtype = x if isinstance(x, torch.dtype) else dtype
        return self if dtype is None else self.recorder.record(torch.Tensor.to, (self, dtype))

    def __getattr__(self, name: str) -> Any:
        is_in_place = name.endswith("_")
        method = getattr(torch.Tensor, name.removesuffix("_"), None)
        if name.startswith("_") or not callable(method):
            raise AttributeError(f"a traced value has no attribute {name}")

        def call(*args: Any, **kwargs: Any) -> "Symbol":
            kwargs.pop("device", None)
            result = self.recorder.record(method, (self, *args), kwargs)
            return self.assign(result) if is_in_place else result

        return call

    def assign(self, result: "Symbol") -> "Symbol":
        """Applies an in-place operation, which every reference to this symbol then sees."""
        self.number = self.recorder.record(torch.Tensor.type_as, (result, self)).number
        return self

    def __getitem__(self, index: Any) -> "Symbol":
        return self.recorder.record(torch.Tensor.__getitem__, (self, index))

    def __iter__(self) -> Iterator["Symbol"]:
        return iter([self[i] for i in range(self.shape[0])])

    def __bool__(self) -> NoReturn:
        raise BranchError(
            "a score_mod or mask_mod cannot branch in Python on its arguments, because one call "
            "covers all scores; use torch.where, & and | in place of `if`, `and`, `or`, min and max"
        )


def _operator(func: Callable[..., Any]) -> Callable[..., Symbol]:
    return lambda self, *other: self.recorder.record(func, (self, *other))


def _reflected(func: Callable[..., Any]) -> Callable[..., Symbol]:
    return lambda self, other: self.recorder.record(func, (other, self))


def _in_place(func: Callable[..., Any]) -> Callable[..., Symbol]:
    return lambda self, other: self.assign(self.recorder.record(func, (self, other)))


for _name in f"{_ARITHMETIC} lt le gt ge eq ne neg pos abs invert".split():
    setattr(Symbol, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
for _name in _ARITHMETIC.split():
    setattr(Symbol, f"__r{_name}__", _reflected(getattr(operator, f"__{_name}__")))
    setattr(Symbol, f"__i{_name}__", _in_place(getattr(operator, f"__{_name}__")))
