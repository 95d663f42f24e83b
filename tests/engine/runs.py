"""A small private training run, for the engine's tests."""

import contextlib
import io

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import data

import torch_bridge


def examples(count=40):
    generator = torch.Generator().manual_seed(1)
    return [
        {"x": torch.randn(6, generator=generator), "y": torch.tensor(i % 3), "id": torch.tensor(i)}
        for i in range(count)
    ]


def loss(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"])


class Run:
    def __init__(
        self, seed=0, model=None, loader=None, accountant="rdp", sgd=None, secure=False, **options
    ):
        torch.manual_seed(0)
        model = model or nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
        self.engine = torch_bridge.dp.PrivacyEngine(
            accountant=accountant, seed=seed, secure_mode=secure
        )
        by_target = "target_epsilon" in options
        make = self.engine.make_private_with_epsilon if by_target else self.engine.make_private
        budget = {"target_delta": 1e-5} if by_target else {"noise_multiplier": 1.0}
        self.model, self.optimizer, self.loader = make(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), **sgd or {"lr": 1}),
            data_loader=data.DataLoader(examples(), 10) if loader is None else loader,
            **budget | {"max_grad_norm": 0.5} | options,
        )

    def make_private_again(self, **options):
        _, self.optimizer, self.loader = self.engine.make_private(
            **self.parts(data_loader=self.loader, noise_multiplier=1.0, max_grad_norm=0.5) | options
        )

    def weights(self):
        return flat(self.model.parameters())

    def step(self, batch, loss=loss):
        """Takes a step, and returns the change in the weights."""
        before = self.weights()
        self.optimizer.zero_grad()
        self.optimizer.backward(loss, batch)
        self.optimizer.step()
        return before - self.weights()

    def train(self, steps, loss=loss):
        """Each step's examples and update."""
        record = []
        while len(record) < steps:
            for batch in self.loader:
                record.append((batch["id"].tolist(), self.step(batch, loss).tolist()))
                if len(record) == steps:
                    break
        return record

    def parts(self, **more):
        return {"module": self.model, "optimizer": self.optimizer, **more}


def saved(run, **more):
    run.engine.save_checkpoint(path=(file := io.BytesIO()), **run.parts(**more))
    return io.BytesIO(file.getvalue())


@contextlib.contextmanager
def default_device(device):
    """With "meta", a tensor made without a device has no values, so using it fails."""
    torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(None)


def no_gradient(model, batch):
    return 0 * model(batch["x"]).sum()


def in_parts(run, size):
    """The run's loader under Opacus' `BatchMemoryManager`."""
    from opacus.utils.batch_memory_manager import BatchMemoryManager

    manager = BatchMemoryManager(
        data_loader=run.loader, max_physical_batch_size=size, optimizer=run.optimizer
    )
    with manager as loader:
        return loader


def flat(tensors):
    return torch.cat([x.detach().flatten() for x in tensors])


def example_grads(model, batch, loss=loss):
    """`[examples, elements]`, by a plain loop."""
    rows = [{name: x[i : i + 1] for name, x in batch.items()} for i in range(len(batch["x"]))]
    return torch.stack(
        [flat(torch.autograd.grad(loss(model, x), model.parameters())) for x in rows]
    )


ADAPTIVE = {
    "clipping": "adaptive",
    "target_unclipped_quantile": 0.5,
    "clipbound_learning_rate": 0.2,
    "max_clipbound": 100,
    "min_clipbound": 0.01,
    "unclipped_num_std": 1.0,
}
