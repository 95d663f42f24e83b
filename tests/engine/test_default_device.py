"""`torch.set_default_device` changes nothing: each tensor that the engine makes names its device.

The model and the data stay on the CPU while the default is "meta", and the run must be the same.
"""

import ast
import copy

import pytest
import torch
from torch import nn
from torch.utils import data
from torch.utils._device import _device_constructors

import torch_bridge
from tests.engine.runs import ADAPTIVE, Run, default_device, examples, loss, saved
from tests.support import ROOT

opacus = pytest.importorskip("opacus")  # Not on every GPU machine.

ROWS = examples()
GROUPS = [i % 15 for i in range(40)]
OPTIONS = {
    "plain": {},
    "BandMF": {"noise": torch_bridge.dp.BandMF(2, coefficients=[2, 1])},
    "adaptive": ADAPTIVE,
    "groups": {"group_by": GROUPS},
    "per layer": {"clipping": "per_layer"},
    "a clipping function": {"clipping": lambda norm: 0.5 / (norm + 0.1)},
    "a target": {"target_epsilon": 3.0, "steps": 8},
}


def on_both_defaults(program):
    """Returns what `program(model)` gives with each default device."""
    results, model = [], nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
    for device in ("cpu", "meta"):
        with default_device(device):
            results.append(program(copy.deepcopy(model)))
    return results


def start(model, rows=ROWS, size=10, generator=None, **options):
    return Run(model=model, loader=data.DataLoader(rows, size, generator=generator), **options)


@pytest.mark.filterwarnings("ignore:Optimal order is the")
@pytest.mark.parametrize("name", OPTIONS)
def test_training_with_a_checkpoint_between(name):
    def program(model):
        first, second = (start(x, **OPTIONS[name]) for x in (copy.deepcopy(model), model))
        steps = first.train(3)
        second.engine.load_checkpoint(path=saved(first), **second.parts())
        return steps + second.train(3), second.engine.get_epsilon(1e-5)

    expected, actual = on_both_defaults(program)
    assert actual == expected


def test_empty_batches_that_never_reach_backward():
    def program(model):
        run, sizes = start(model, ROWS[:8], 1, **ADAPTIVE), []
        for batch in run.loader:
            sizes.append(len(batch["x"]))
            if sizes[-1]:
                run.optimizer.backward(loss, batch)
            run.optimizer.step()
        assert 0 in sizes
        return run.weights().tolist()

    expected, actual = on_both_defaults(program)
    assert actual == expected


@pytest.mark.parametrize("as_values", [torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.clone])
def test_releases(as_values):
    def program(model):
        (run := start(model)).train(1)
        values, options = as_values(run.optimizer.norms), {"bounds": (0, 9), "noise_multiplier": 1}
        mean = run.optimizer.release_mean(values, **options)
        return mean, run.optimizer.release_quantile(values, 0.5, **options)

    expected, actual = on_both_defaults(program)
    assert actual == expected


def test_secure_mode():
    pytest.importorskip("cryptography")

    def program(model):
        run = start(model, seed=None, secure=True, **ADAPTIVE)
        run.engine._ledger.randomness.secret = 5
        return run.train(2)

    expected, actual = on_both_defaults(program)
    assert actual == expected


def test_a_noise_function_a_scaler_and_a_loaders_own_generator():
    class Mine(opacus.accountants.RDPAccountant):
        pass

    def program(model):
        run, scaler = start(model, generator=torch.Generator()), torch.amp.GradScaler("cpu")
        run.engine.accountant = Mine()
        run.make_private_again(noise=lambda normal: normal().clamp(-2, 2), group_by=GROUPS)
        run.optimizer.backward(loss, next(iter(run.loader)))
        scaler.step(run.optimizer)
        return run.weights().tolist()

    expected, actual = on_both_defaults(program)
    assert actual == expected


def test_a_sharded_model(shard):
    def train(model, device):
        with default_device(device):
            run = start(model)
            run.optimizer.backward(loss, next(iter(run.loader)))
            run.optimizer.step()
        return [p.full_tensor().tolist() for p in model.parameters()]

    assert train(shard(), "meta") == train(shard(), "cpu")


def test_no_line_of_the_engine_makes_a_tensor_or_a_generator_on_the_default_device():
    """This reaches the lines that only several ranks or a GPU would run."""
    factories = {f"torch.{x.__name__}" for x in _device_constructors()}
    calls = [
        (f"{file.name}:{node.lineno}", node)
        for file in (ROOT / "torch_bridge/dp").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in {*factories, "torch.Generator"}
    ]

    def names_a_device(call):
        is_first = ast.unparse(call.func) == "torch.Generator" and call.args
        return is_first or any(x.arg == "device" for x in call.keywords)

    assert len(calls) > 15
    assert [place for place, call in calls if not names_a_device(call)] == []
