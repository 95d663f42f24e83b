"""One rank of a run in which the engine's checks end differently on the two ranks."""

import datetime
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils import data

from tests.engine.runs import Run, examples, loss
from tests.per_sample.faults import spoil_the_loop


def cox(model, batch):
    risk = model(batch["x"])[:, 0]
    return (risk.logcumsumexp(0) - risk).mean()


def new_run(kind, loader=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
    if kind == "sharded":
        for module in (model[0], model):
            fully_shard(module)
    return Run(model=model, loader=loader or data.DataLoader(examples(), 2))


def train_with_a_late_long_example(kind):
    """The loss notices its padding, and only the second rank has an example that causes any."""

    def pad(rows):
        return nn.utils.rnn.pad_sequence(rows, batch_first=True)

    torch.manual_seed(0)
    rows = [torch.randn(9 if i == 1 else 2, 6) for i in range(40)]
    run, steps = new_run(kind, data.DataLoader(rows, 8, collate_fn=pad)), 0
    try:
        while True:
            for batch in run.loader:
                run.optimizer.backward(lambda model, x: model(x).square().mean(), batch)
                run.optimizer.step()
                steps += 1
    except RuntimeError as error:
        return {"error": str(error), "steps": steps, "history": run.engine.accountant.history}


def train(kind, loss_fn, sizes):
    """Steps on the next batches in which the ranks have, or lack, examples as `sizes` says."""
    run, error = new_run(kind), None
    try:
        for wanted in sizes:
            batch = next(x for x in run.loader if have_examples(x) == wanted)
            if len(batch["x"]):
                run.optimizer.backward(loss_fn, batch)
            run.optimizer.step()
    except RuntimeError as caught:
        error = str(caught)
    return {"error": error, "epsilon": run.engine.get_epsilon(1e-5)}


def have_examples(batch):
    everyones = [None, None]
    dist.all_gather_object(everyones, len(batch["x"]) > 0)
    return tuple(everyones)


if __name__ == "__main__":
    rank, folder, minute = int(sys.argv[1]), sys.argv[2], datetime.timedelta(minutes=1)
    dist.init_process_group("gloo", f"file://{folder}/store", minute, world_size=2, rank=rank)
    results = {}
    for kind in ("replicated", "sharded"):
        results[kind, "first is empty"] = train(kind, cox, [(False, True)])
        results[kind, "first passes"] = train(kind, cox if rank else loss, [(True, True)])
        results[kind, "later"] = train(kind, loss, [(False, True), (True, False), (True, True)])
        results[kind, "padding"] = train_with_a_late_long_example(kind)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        spoil_the_loop(patch)
        assert train("sharded", loss, [(True, False)])["error"] is None
    results["overruled"] = " ".join(str(x.message) for x in caught)
    torch.save(results, f"{folder}/{rank}.pt")
    dist.destroy_process_group()
