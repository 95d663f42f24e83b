import random
import zlib

import pytest
import torch


@pytest.fixture
def seed(request):
    """One for each test and each `--seed`."""
    return zlib.crc32(f"{request.config.getoption('seed')} {request.node.name}".encode())


@pytest.fixture
def rng(seed):
    torch.manual_seed(seed)
    return random.Random(seed)


@pytest.fixture
def exhaustive(request):
    return request.config.getoption("exhaustive")
