"""NCCL takes only tensors on a GPU, and each rank must use a GPU of its own."""

import contextlib
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn

pytest.importorskip("opacus")  # Not on every GPU machine.


class PretendGpus(torch.overrides.TorchFunctionMode):
    """A tensor that is moved to a GPU stays in the CPU's memory, but reports that device."""

    def __init__(self):
        super().__init__()
        self.devices = {}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function == torch.Tensor.device.__get__:
            return self.devices.get(args[0].untyped_storage(), torch.device("cpu"))
        if function is torch.Tensor.to:
            result, device = args[0].clone(), torch.device(args[1])
        elif function is torch.Tensor.contiguous:
            result, device = function(*args), self.devices.get(args[0].untyped_storage())
        else:
            return function(*args, **kwargs or {})
        self.devices[result.untyped_storage()] = device or torch.device("cpu")
        return result


@pytest.fixture
def devices(monkeypatch):
    """The device of each collective of rank 3, in a double of NCCL, with no `set_device`."""
    used, current = [], [0]

    def collective(x, *_, **__):
        assert x.is_contiguous()
        used.append(str(x.device))
        x.fill_(7)  # What the other ranks send.
        return types.SimpleNamespace(wait=lambda: None)

    @contextlib.contextmanager
    def device_index(index):
        current.append(index)
        yield
        current.pop()

    doubles = {
        dist: {
            "is_initialized": lambda: True,
            "get_rank": lambda: 3,
            "get_world_size": lambda: 4,
            "get_backend_config": lambda: "cuda:nccl",
            "broadcast": collective,
            "all_reduce": collective,
            "all_gather_object": lambda *_: used.append(f"cuda:{current[-1]}"),
        },
        torch.accelerator: {
            "device_count": lambda: 4,
            "current_device_index": lambda: current[-1],
            "device_index": device_index,
        },
    }
    for module, functions in doubles.items():
        for name, function in functions.items():
            monkeypatch.setattr(module, name, function)
    return used


@pytest.mark.parametrize(("home", "carrier"), [("cuda:2", "cuda:2"), ("cpu", "cuda:3")])
def test_everything_travels_through_the_ranks_own_gpu(devices, home, carrier):
    from torch_bridge.dp._distributed import ranks

    with PretendGpus():
        model = nn.Module()
        model.weight = nn.Parameter(torch.zeros(3, 2).to(home))
        model.register_buffer("on_the_cpu", torch.zeros(2, 3).T)
        sums = [torch.zeros(3).to(home), torch.zeros(3, 2).T]
        ranks.require_agreement({"max_grad_norm": 1}, model)
        ranks.copy_first_ranks_model(model)
        ranks.add_up(sums, model)
        assert model.on_the_cpu.device.type == "cpu"
    assert devices == [carrier] * 5
    assert all((x == 7).all() for x in (*model.state_dict().values(), *sums))
