"""One rank of test_distributed.py, or the single process that it is compared with."""

import sys
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.utils import data

import torch_bridge
from tests.engine.runs import ADAPTIVE, Run, examples, in_parts, loss


def train(rank, seed, wrap=lambda model: model, batch_size=2, device="cpu"):
    torch.manual_seed(0)
    rows = data.TensorDataset(torch.randn(24, 6), torch.arange(24))
    torch.manual_seed(rank)  # Every rank starts with other weights.
    model = nn.Linear(6, 3).to(device)
    model.register_buffer("expanded", torch.randn(2).expand(3, 2))  # It stays on the CPU.
    engine = torch_bridge.dp.PrivacyEngine(accountant="rdp", seed=seed)
    model, optimizer, loader = engine.make_private(
        module=wrap(model),
        optimizer=torch.optim.SGD(model.parameters(), lr=1),
        data_loader=data.DataLoader(rows, batch_size),
        noise_multiplier=1,
        max_grad_norm=0.5,
    )
    batches = []
    if seed is None and rank == 0:
        next(iter(loader))  # From here on the ranks are out of step.
    for x, ids in loader:
        optimizer.backward(lambda model, x: model(x).sin().sum(), x.to(device))
        optimizer.step()
        batches.append(ids.tolist())
    state = {name: x.tolist() for name, x in model.state_dict().items()}
    return {"batches": batches, "spent": engine.accountant.history, **state}


def train_with_mechanisms(device="cpu", secure=False):
    """Groups that span parts, adaptive clipping, BandMF, a loss scale and a release, together."""
    torch.manual_seed(0)
    model = nn.Linear(6, 3).to(device)
    options = ADAPTIVE | {"group_by": [i % 15 for i in range(40)], "secure": secure}
    noise = torch_bridge.dp.BandMF(2, coefficients=[2, 1])
    run, means, losses = Run(None if secure else 0, model, noise=noise, **options), [], []
    run.optimizer.loss_scale = 8
    for batch in in_parts(run, 2):
        batch = {name: x.to(device) for name, x in batch.items()}
        losses += run.optimizer.backward(loss, batch).tolist()
        if run.optimizer.pre_step():
            run.optimizer.original_optimizer.step()
            means.append(run.optimizer.release_mean(losses, bounds=(0, 3), noise_multiplier=0.1))
            losses = []
        run.optimizer.zero_grad()
    numbers = [*run.weights().tolist(), *means, run.optimizer.max_grad_norm]
    return {"numbers": numbers, "spent": run.engine.accountant.history}


class Augmented(data.Dataset):
    def __init__(self, rank, order=range(40), fields=("x", "y")):
        self.items, self.fields = [examples()[i] for i in order], fields
        self.own = torch.Generator().manual_seed(rank)
        torch.manual_seed(rank)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        item = self.items[index]
        item = item | {"x": item["x"] + torch.randn(6, generator=self.own)}
        item["jittered"] = item["y"] + torch.rand(())
        return {name: item[name] for name in self.fields}


def shuffled(rank, count=40):
    return torch.randperm(count, generator=torch.Generator().manual_seed(rank)).tolist()


def with_one_swap(rank):
    """The difference is too small for a sample of the items to find."""
    return [0, 1 + rank, 2 - rank, *range(3, 10_000)]


DATA_SETS = {
    "same": lambda rank: Augmented(rank, fields=("x", "y", "jittered")),
    "shuffled": lambda rank: [examples()[i] for i in shuffled(rank)],
    "shuffled and augmented": lambda rank: Augmented(rank, shuffled(rank)),
    "texts": lambda rank: [{"text": f"note {i}"} for i in shuffled(rank, 1000)],
    "subset": lambda rank: data.Subset(range(10_000), with_one_swap(rank)),
    "tensors": lambda rank: data.TensorDataset(torch.tensor(with_one_swap(rank))),
    "all random": lambda rank: Augmented(rank, fields=("x",)),
}


def verdict_on(dataset, device):
    with warnings.catch_warnings(action="error", category=UserWarning):
        try:
            Run(model=nn.Linear(6, 3).to(device), loader=data.DataLoader(dataset, 10))
        except (ValueError, UserWarning) as error:
            return f"{type(error).__name__}: {error}"
    return "accepted"


def replicated(model):
    return nn.parallel.DistributedDataParallel(model, init_sync=False)  # The engine copies it.


if __name__ == "__main__":
    rank, folder, backend = int(sys.argv[1]), *sys.argv[2:]
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=2)
    device = f"cuda:{rank}" if backend == "nccl" else "cpu"
    results = {
        "seeded": train(rank, 0, device=device),
        "wrapped": train(rank, 0, replicated, device=device),
        "mechanisms": train_with_mechanisms(device),
        "secure": train_with_mechanisms(device, secure=True),
        "unseeded": train(rank, None, device=device),
    }
    try:
        train(rank, 0, batch_size=2 + rank, device=device)
    except ValueError as error:
        results["refusal"] = str(error)
    results["data"] = {name: verdict_on(make(rank), device) for name, make in DATA_SETS.items()}
    torch.save(results, f"{folder}/{rank}.pt")
    dist.destroy_process_group()
