"""Sampling and noise from a cryptographic generator."""

import io
import secrets

import numpy as np
import pytest
import scipy.stats
import torch
from torch import nn
from torch.utils import data

from tests.engine.runs import Run, no_gradient, saved

pytest.importorskip("opacus")  # Not on every GPU machine.
pytest.importorskip("cryptography")


@pytest.fixture
def fixed_key(monkeypatch):
    """Statistical tests must not fail by chance."""
    monkeypatch.setattr(secrets, "randbits", lambda bits: 2**bits - 1)


def secure(**options):
    return Run(seed=None, secure=True, **options)


@pytest.mark.usefixtures("fixed_key")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_noise_is_white_and_gaussian(device, dtype):
    run = secure(model=nn.Linear(6, 20_001, device=device, dtype=dtype), verify=False)
    steps = run.train(2, lambda model, b: no_gradient(model, {"x": b["x"].to(device, dtype)}))
    noise = np.array([update for _, update in steps]) * 10 / 0.5
    assert scipy.stats.kstest(noise.ravel(), "norm").pvalue > 0.01
    assert noise.std() == pytest.approx(1, abs=0.005)
    assert (np.abs(noise) > 3).mean() == pytest.approx(0.0027, rel=0.12)
    for series in (noise.ravel(), noise.ravel() ** 2 - 1):  # At every lag, also between steps.
        correlations = np.fft.irfft(np.abs(np.fft.rfft(series)) ** 2)
        assert np.abs(correlations[1:] / correlations[0]).max() < 0.012


@pytest.mark.usefixtures("fixed_key")
def test_each_value_is_a_sum_of_four_draws_from_aes():
    import hmac

    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

    run = secure(model=nn.Linear(6, 1, bias=False), max_grad_norm=1, loss_reduction="sum")
    key = hmac.digest(str(2**256 - 1).encode(), b"1,1", "sha256")
    stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor().update(bytes(96))
    first, second = np.frombuffer(stream, np.int32).reshape(2, 4, 3) / 2**31
    draws = np.sqrt(-2 * np.log(np.abs(first))) * np.exp(1j * np.pi * second)
    expected = np.concatenate([draws.real, draws.imag], 1).sum(0) / 2
    np.testing.assert_allclose(run.train(1, no_gradient)[0][1], expected, atol=1e-5)


@pytest.mark.usefixtures("fixed_key")
def test_sampling_is_poisson():
    sampler = secure(loader=data.DataLoader(range(20), 5)).loader.batch_sampler
    masks = np.array([np.isin(range(20), sampler.indices(n)) for n in range(2000)])
    np.testing.assert_allclose(masks.mean(0), 0.25, atol=0.04)
    this_and_next = np.concatenate([masks[:-1], masks[1:]], 1)
    assert np.abs(np.corrcoef(this_and_next.T) - np.eye(40)).max() < 0.1
    large = secure(loader=data.DataLoader(range(200_000), 1), sample_rate=0.1).loader.batch_sampler
    assert np.histogram(large.indices(0), 4)[0] == pytest.approx([5000] * 4, rel=0.05)
    assert len(next(iter(secure(loader=data.DataLoader(range(9), 9)).loader))) == 9


def test_no_other_generator_is_used(monkeypatch):
    run = secure(verify=False)
    monkeypatch.delattr(np.random, "default_rng")
    monkeypatch.setattr(torch.Tensor, "normal_", None)
    state = torch.get_rng_state()
    batch = data.default_collate(
        [run.loader.dataset[i] for i in next(iter(run.loader.batch_sampler))]
    )
    assert run.step(batch).all()
    assert torch.equal(torch.get_rng_state(), state)


def test_a_resumed_run_keeps_its_budget_and_has_a_new_key():
    first, second = secure(), secure()
    first.train(2)
    second.engine.load_checkpoint(path=saved(first), **second.parts())
    assert set(first.engine.state_dict()["jaxattn"]) == {
        "version",
        "steps",
        "next_batch",
        "left_in_epoch",
        "runs",
    }
    assert first.train(1, no_gradient)[0][1] != second.train(1, no_gradient)[0][1]
    assert second.engine.accountant.history == [(1.0, 0.25, 3)]
    torch.save(second.engine, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=False).secure_mode


def test_a_seed_is_refused():
    with pytest.raises(ValueError, match="secure_mode=True cannot have a seed"):
        Run(seed=0, secure=True)


@pytest.mark.usefixtures("fixed_key")
def test_the_gpus_code_does_not_change_the_noise(monkeypatch):
    from torch_bridge.dp import _randomness as randomness
    from torch_bridge.dp import _secure as secure

    def draw():
        spec = randomness.TensorSpec((3, 50_001), torch.float32, torch.device("cpu"))
        return secure.SecureRandomness().gaussian(1, 1)(spec, 2.0)

    expected = draw()
    monkeypatch.setattr(secure, "_GPU_CHUNK", secure._CPU_CHUNK)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    torch.testing.assert_close(draw(), expected)
