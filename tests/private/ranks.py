"""One rank of test_distributed.py, or the single process that it is held against."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils import data

import torch_bridge


def train(rank, seed, wrap=lambda model: model, batch_size=2):
    torch.manual_seed(0)
    rows = data.TensorDataset(torch.randn(24, 6), torch.arange(24))
    torch.manual_seed(rank)  # Every rank starts with other weights.
    model, engine = nn.Linear(6, 3), torch_bridge.dp.PrivacyEngine(accountant="rdp", seed=seed)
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
        optimizer.backward(lambda model, x: model(x).sin().sum(), x)
        optimizer.step()
        batches.append(ids.tolist())
    return {"batches": batches, "weight": model.weight.tolist(), "spent": engine.accountant.history}


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), sys.argv[2]
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    results = {
        "seeded": train(rank, 0),
        "wrapped": train(rank, 0, nn.parallel.DistributedDataParallel),
        "unseeded": train(rank, None),
    }
    try:
        train(rank, 0, batch_size=2 + rank)
    except ValueError as error:
        results["refusal"] = str(error)
    torch.save(results, f"{folder}/{rank}.pt")
    dist.destroy_process_group()
