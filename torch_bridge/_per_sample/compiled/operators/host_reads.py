"""Detects reads of a tensor's values that dispatch no operator, such as `tolist`.

A graph would otherwise hold the result as a constant, and keep using it after the tensor changed.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torch_bridge._compat import functorch, modes, pytree
from torch_bridge._compat.dispatch import no_dispatch_modes
from torch_bridge._compat.tensors import storage_of
from torch_bridge._per_sample.compiled.operators.generators import SETS_THE_GENERATOR
from torch_bridge._per_sample.compiled.operators.recorder import Recorder
from torch_bridge._per_sample.fallback import runs_users_code

_T: Any = torch.Tensor
_EXPOSE_MEMORY = {"numpy", "__array__", "__dlpack__", "apply_", "map_", "map2_", "__repr__"}
# Only calls by the user count, because jaxattn and torch use these just to tell tensors apart.
_EXPOSE_ADDRESS = {"data_ptr", "const_data_ptr", "untyped_storage"}
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, _T.new_tensor, _T.new}
# `torch.FloatTensor` and the like call these on a list's items, where no operator is recorded.
_TO_A_NUMBER = {"__float__", "__int__", "__index__", "__bool__", "__complex__", "item"}
# Like `*_as`, these may take a tensor only for its dtype, device or shape.
_METADATA_ONLY = {_T.to, torch.broadcast_tensors}


class HostReadDetector(TorchFunctionMode):
    """Turns each such read into a check in the graph, or refuses the trace.

    This mode runs below the vectorised route's modes. While modes are disabled, the profiling hook
    still reports calls through `on_native_call`.
    """

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def on_native_call(self, function: Any, is_users: bool) -> None:
        """Called before each C function. `is_users` says that the user's code is calling it."""
        owner, name = function.__self__, function.__name__
        if issubclass(type(owner), torch.Generator) and name in ("manual_seed", "seed"):
            self._recorder.refuse(SETS_THE_GENERATOR)
        elif issubclass(type(owner), torch.Tensor) and (is_users or name not in _EXPOSE_ADDRESS):
            self.note_method(owner, name)

    def note_method(self, x: torch.Tensor, name: str) -> None:
        if name in _EXPOSE_MEMORY or name in _EXPOSE_ADDRESS:
            self._recorder.refuse(f"it calls {name}, which reads a tensor's memory; use operators")
        elif name == "tolist" and type(x) in (_T, torch.nn.Parameter):
            with modes.no_function_handlers(), no_dispatch_modes():
                if not functorch.is_mapped(x):  # The route itself reads the examples' values.
                    outside = functorch.outside_vmap if functorch.transform_depth() else _call
                    self._recorder.note_read(_T.tolist, [x], outside(_T.tolist, x))

    @runs_users_code
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, name = self._recorder, getattr(func, "__name__", "")
        if name in _EXPOSE_MEMORY or name == "tolist":
            self.note_method(args[0], name)
        elif func == _T.grad.__get__:
            recorder.refuse("it reads a tensor's .grad; do that outside the loss")
        start = len(recorder.storages_read)
        result = func(*args, **kwargs or {})
        if not recorder.refusal and name != "__get__":
            self.require_operands_read(func, (args, kwargs), result, start)
        return result

    def require_operands_read(self, func: Any, arguments: Any, result: Any, start: int) -> None:
        """Refuses a call that read a tensor without an operator, as `tensor_split` does indices."""
        name, recorder = getattr(func, "__name__", ""), self._recorder
        results = [x for x in pytree.tree_leaves(result) if isinstance(x, _T)]
        if not (results or name in _TO_A_NUMBER) or func in _METADATA_ONLY or name.endswith("_as"):
            return
        if name.partition("_")[0] == "new" or name.endswith("_like"):
            arguments = arguments[0][1:], arguments[1]
        with modes.no_function_handlers():
            seen = {*recorder.storages_read[start:], *map(storage_of, results)}
            for x in pytree.tree_leaves(arguments):
                if type(x) not in (_T, torch.nn.Parameter) or storage_of(x) in seen:
                    continue
                is_integral = not (x.is_floating_point() or x.is_complex())
                is_suspect = is_integral or func in _CONSTRUCTORS or name in _TO_A_NUMBER
                if is_suspect and recorder.sources_of(x):
                    recorder.refuse(
                        f"{name} reads a tensor's values without an operator; pass it numbers, or "
                        "join tensors with torch.stack"
                    )


def _call(function: Any, *args: Any) -> Any:
    return function(*args)
