import jax
import pytest

from jaxattn._testing import cases
from tests.conftest import CUDA


@pytest.fixture(params=["cuda_emulator", CUDA])
def cuda(request):
    with jax.default_device(cases.device_for(request.param)):
        yield request.param
