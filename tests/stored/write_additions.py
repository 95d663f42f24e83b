"""Writes what the second release added: `python -m tests.stored.write_additions FOLDER`.

`format_1_additions` was written by commit 5e50eba. Never rewrite it.
"""

import json
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import torch

from tests.stored import later_programs as programs


def write_mechanisms(folder):
    run = programs.Mechanisms()
    run.train(5)
    states = {"model": run.model.state_dict(), "optimizer": run.optimizer.state_dict()}
    torch.save(states, folder / "optimizer.pt")
    run.engine.save_checkpoint(
        path=folder / "checkpoint.pt", module=run.model, optimizer=run.optimizer
    )
    torch.save(run.engine, folder / "engine.pt")
    expected = {}
    for name in ("optimizer", "checkpoint"):
        resumed = resume(folder, name)
        expected[name] = {"steps": resumed.train(6), "epsilon": resumed.engine.get_epsilon(1e-5)}
    secure = programs.Mechanisms(secure_mode=True)
    secure.train(2)
    torch.save(secure.engine, folder / "secure_engine.pt")
    expected["secure batches"] = [ids.tolist() for ids, _ in secure.loader]
    return expected


def resume(folder, name):
    run = programs.Mechanisms()
    if name == "checkpoint":
        path = folder / "checkpoint.pt"
        run.engine.load_checkpoint(path=path, module=run.model, optimizer=run.optimizer)
    else:
        states = torch.load(folder / "optimizer.pt")
        run.model.load_state_dict(states["model"])
        run.optimizer.load_state_dict(states["optimizer"])
    return run


def write_trainer(folder):
    with tempfile.TemporaryDirectory() as run:
        (trainer := programs.trainer(run)).train()
        # The arguments hold this folder's path, and resuming does not read them.
        skip = shutil.ignore_patterns("training_args.bin")
        shutil.copytree(Path(run, "checkpoint-3"), folder / "checkpoint-3", ignore=skip)
    weights = trainer.model.layer.weight.flatten().tolist()
    return {"weights": weights, "epsilon": trainer.state.log_history[-1]["epsilon"]}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    torch.save(programs.results(), folder / "results.pt")
    (folder / "jax_factored_grads.pkl").write_bytes(pickle.dumps(programs.jax_factored_grads()))
    expected = write_mechanisms(folder) | {
        "trainer": write_trainer(folder),
        "torch projection": programs.torch_projection().tolist(),
        "jax projection": programs.jax_projection().tolist(),
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
