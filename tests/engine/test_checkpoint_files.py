"""A checkpoint's file, when saving is killed, the disk is full, or the file is cut short."""

import errno
import io
import re
import resource
import signal

import pytest
from torch import nn

from tests.engine.runs import Run
from tests.support import run_python

pytest.importorskip("opacus")  # Not on every GPU machine.


@pytest.fixture
def run():
    return Run(model=nn.Linear(6, 3000))


@pytest.fixture
def path(tmp_path, run):
    run.engine.save_checkpoint(path=tmp_path / "run.pt", **run.parts())
    return tmp_path / "run.pt"


def files_beside(path):
    return {file.name: file.read_bytes() for file in path.parent.iterdir()}


def test_a_failed_save_keeps_the_last_checkpoint(run, path):
    before = files_beside(path)
    with pytest.raises(TypeError, match="cannot pickle"):
        run.engine.save_checkpoint(path=path, **run.parts(checkpoint_dict={"x": (x for x in "")}))
    assert files_beside(path) == before


@pytest.mark.parametrize("room", [0, 100, 30_000])
def test_a_disk_that_fills_is_named_with_the_file(run, path, room):
    before, limits = files_beside(path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError, match="cannot save the checkpoint: File too large") as caught:
            run.engine.save_checkpoint(path=path, **run.parts())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path))
    assert files_beside(path) == before


def test_a_missing_folder_or_file_is_named(run, tmp_path):
    for action in (run.engine.save_checkpoint, run.engine.load_checkpoint):
        with pytest.raises(FileNotFoundError, match=r"nowhere/run\.pt"):
            action(path=tmp_path / "nowhere/run.pt", **run.parts())


def test_an_interrupt_within_a_write_stays_an_interrupt(run):
    class Interrupted(io.BytesIO):
        def write(self, content):
            if len(content) > 30_000:
                raise KeyboardInterrupt
            return super().write(content)

    with pytest.raises(KeyboardInterrupt):
        run.engine.save_checkpoint(path=Interrupted(), **run.parts())


@pytest.mark.parametrize("kept", [0, 1, 3, 10, 100, 5000, 50_000, -1])
def test_a_truncated_file_is_named(run, path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=f"{re.escape(str(path))}.* damaged"):
        run.engine.load_checkpoint(path=path, **run.parts())


KILLED = """
import os, signal, sys
from torch_bridge.dp._accounting import files
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
files.write({"weights": bytes(1000)}, sys.argv[1], {})
"""


def test_the_next_save_removes_what_a_killed_one_left(run, path):
    before = files_beside(path)
    assert run_python("-c", KILLED, path, check=False).returncode == -signal.SIGKILL
    assert len(files_beside(path)) == 2
    assert before.items() < files_beside(path).items()
    (path.parent / ".next.pt.20260101").touch()  # The user's own backup.
    run.engine.save_checkpoint(path=path.with_name("next.pt"), **run.parts())
    assert set(files_beside(path)) == {"run.pt", "next.pt", ".next.pt.20260101"}


def test_a_save_leaves_the_draft_of_another_that_is_under_way(run, path):
    class SavesMeanwhile:
        def __reduce__(self):
            run.engine.save_checkpoint(path=path, **run.parts())
            return int, ()

    run.engine.save_checkpoint(path=path, **run.parts(checkpoint_dict={"x": SavesMeanwhile()}))
    assert set(files_beside(path)) == {"run.pt"}
