import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

from tests.bridge.conftest import calls, device, seeded

__all__ = ["calls", "device", "seeded"]


@pytest.fixture
def shard():
    """Makes the model of `Run` under `fully_shard`, with this process as the only rank."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh("cpu", (1,))

    def sharded(**options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
        return fsdp.fully_shard(model, mesh=mesh, **options)

    yield sharded
    dist.destroy_process_group()
