import json
import shutil
from unittest import mock

import jax
import numpy as np
import pytest

from tests.clipping.support import flat, jit
from tests.dp.support import compile_quickly
from tests.support import ROOT, assert_close, assert_same_bits

dp_flax = pytest.importorskip("dp_flax")  # It needs Flax and scikit-learn.

STORED = ROOT / "tests/stored/dp_flax"
SEED = 0x5EED_0123_4567_89AB
FLAGS = ["--width=8", "--layers=1", "--epochs=2", "--learning-rate=0.03"]
FLAGS += ["--epsilon=4", "--accountant=rdp"]


class Runs:
    """Runs the example, with each of its functions compiled once, and records the gradients."""

    def __init__(self):
        self.programs, self.grads = {}, []

    def __call__(self, folder, *flags):
        def compile_once(function):
            if function.__name__ == "loss":  # Only the outermost jit takes compiler options.
                return self.programs.setdefault("loss", jax.jit(function))
            return self.programs.setdefault(function.__name__, mock.Mock(wraps=jit(function)))

        with (
            mock.patch.object(dp_flax, "jax", mock.Mock(wraps=jax, jit=compile_once)),
            pytest.MonkeyPatch.context() as patch,
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            compile_quickly(patch)
            dp_flax.main([*FLAGS, f"--output={folder}", *flags])
        self.grads = [flat(call.args[2]) for call in self.programs["update"].call_args_list]
        self.programs["update"].reset_mock()
        return json.loads((folder / "record.json").read_text())


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """A seeded run, with a copy of the checkpoint of its sixth step in the subfolder `half`."""
    folder, run, save = tmp_path_factory.mktemp("whole"), Runs(), dp_flax.save_checkpoint
    (folder / "half").mkdir()

    def save_and_copy(path, contents):
        save(path, contents)
        if contents["step"] == 6:
            shutil.copy(path, folder / "half")

    with mock.patch.object(dp_flax, "save_checkpoint", save_and_copy):
        record = run(folder, f"--seed={SEED}")
    return mock.Mock(folder=folder, run=run, record=record, grads=run.grads)


def trained(folder):
    return dp_flax.load_checkpoint(folder / "checkpoint.msgpack", {})["training"]


def column(record, name):
    return [point[name] for point in record["points"]]


def test_a_tiny_run_learns_within_its_budget(whole):
    settings, last = whole.record["settings"], whole.record["points"][-1]
    assert (settings["seeded"], "seed" in settings) == (True, False)
    assert last["step"] == settings["steps"] == len(whole.grads) == 12
    assert 3.9 < last["epsilon"] <= 4
    assert last["accuracy"] > 0.3  # Chance is 0.1.
    assert (whole.folder / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_nothing_saved_holds_the_seed_or_a_key(whole):
    saved = b"".join(path.read_bytes() for path in whole.folder.rglob("*.*"))
    secrets = [str(SEED).encode(), SEED.to_bytes(8, "big"), SEED.to_bytes(8, "little")]
    assert [secret for secret in secrets if secret in saved] == []
    arrays = jax.tree.leaves(trained(whole.folder))
    assert {(x.dtype.name, x.size) for x in arrays if x.dtype != np.float32} == {("int32", 1)}


def test_a_seeded_run_resumes_exactly(whole, tmp_path):
    shutil.copytree(whole.folder / "half", tmp_path, dirs_exist_ok=True)
    record = whole.run(tmp_path, "--resume", f"--seed={SEED}")
    assert_same_bits(whole.run.grads, whole.grads[6:])
    assert_same_bits(trained(tmp_path), trained(whole.folder))
    for name in ("step", "epsilon", "accuracy"):
        assert column(record, name) == column(whole.record, name)


def test_an_unseeded_resume_has_new_noise_and_the_true_epsilon(whole, tmp_path):
    shutil.copytree(whole.folder / "half", tmp_path, dirs_exist_ok=True)
    record = whole.run(tmp_path, "--resume")
    # The first step has the same weights. Independent noise alone sets its gradient this far apart.
    deviation = record["settings"]["noise_multiplier"] * 2**0.5 / 256
    assert np.std(whole.run.grads[0] - whole.grads[6]) > 0.9 * deviation
    assert column(record, "epsilon") == column(whole.record, "epsilon")


def test_a_seeded_run_from_before_the_engine_resumes_with_its_batches_and_noise(
    whole, tmp_path, monkeypatch
):
    """Commit acf2081 wrote the stored files, in one run with these flags. Never rewrite them."""
    earlier = pytest.importorskip("dp_flax_earlier")  # It needs jax-privacy.
    for name, static in {"add_clipped": (0, 5), "private_mean": (1, 2)}.items():
        quick = jit(getattr(earlier, name).__wrapped__, static_argnums=static)
        monkeypatch.setattr(earlier, name, quick)
    shutil.copy(STORED / "step_6.msgpack", tmp_path / "checkpoint.msgpack")
    record = whole.run(tmp_path, "--resume", f"--seed={SEED}")
    expected = dp_flax.load_checkpoint(STORED / "step_12.msgpack", {})["training"]
    assert_close(trained(tmp_path), expected)  # Another CPU may round otherwise.
    stored = json.loads((STORED / "record.json").read_text())
    for name in ("step", "epsilon", "accuracy"):
        assert column(record, name) == pytest.approx(column(stored, name))
    again = whole.run(tmp_path, "--resume")  # Its new checkpoint can be resumed too.
    assert column(again, "epsilon") == column(record, "epsilon")


def test_a_resume_that_cannot_be_accounted_for_is_refused(whole, tmp_path):
    with pytest.raises(SystemExit, match=r"cannot resume with --batch-size=64: .* has 256"):
        whole.run(whole.folder, "--resume", "--batch-size=64")
    with pytest.raises(SystemExit, match=r"cannot resume from .*No such file"):
        whole.run(tmp_path, "--resume")
    cut = (whole.folder / "checkpoint.msgpack").read_bytes()[:999]
    (tmp_path / "checkpoint.msgpack").write_bytes(cut)
    with pytest.raises(SystemExit, match=r"cannot resume from .*incomplete"):
        whole.run(tmp_path, "--resume")


def test_a_batch_larger_than_the_data_is_refused():
    with pytest.raises(SystemExit, match="--batch-size must be at most the 1437 training examples"):
        dp_flax.main(["--batch-size=2000"])
