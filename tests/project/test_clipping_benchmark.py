"""The clipping benchmark compares like with like. No time is asserted."""

import functools
import json
import re

import clipping
import clipping_tasks
import clipping_trainer
import pytest
import torch
import torch.nn.functional as F

needs_the_chunked_loss = pytest.mark.skipif(
    not hasattr(F, "linear_cross_entropy"), reason="needs torch's linear_cross_entropy"
)


@needs_the_chunked_loss
@pytest.mark.parametrize("kind", [{"lora": True}, {"tie_word_embeddings": True}])
def test_the_chunked_loss_has_the_gradient_of_the_ordinary_one(kind):
    torch.manual_seed(0)
    model, *batch = clipping_tasks.narrow_head(3, vocab_size=70, tokens=50, **kind)
    parameters = list(clipping.trained(model).values())
    found, expected = (
        torch.autograd.grad(loss(model, batch), parameters)
        for loss in (clipping.chunked_loss_fn, clipping.loss_fn)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
@needs_the_chunked_loss
def test_each_row_times_the_contenders_that_it_names(monkeypatch, tmp_path):
    small = functools.partial(clipping_tasks.narrow_head, vocab_size=70, tokens=9)
    name = "large-vocabulary-tied"
    monkeypatch.setitem(clipping.SETTINGS, name, clipping.SETTINGS[name]._replace(make_task=small))
    clipping.main(["--models", name, "GRU", "--batch-size=2", "--rounds=2", f"--output={tmp_path}"])
    record = json.loads((tmp_path / "clipping.json").read_text())
    assert {name: list(x) for name, x in record.items()} == {
        name: ["ordinary", "ordinary, chunked loss", "clipped_grad_sum"],
        "GRU": ["ordinary", "clipped_grad_sum"],
    }


@pytest.mark.slow
def test_a_compiled_row_stands_beside_the_compiled_ordinary_step(monkeypatch, tmp_path, capsys):
    sizes = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "vocab_size": 40}
    small = functools.partial(clipping_tasks.bert, sizes=sizes, tokens=5)
    setting = clipping.SETTINGS["narrow-BERT"]._replace(make_task=small)
    monkeypatch.setitem(clipping.SETTINGS, "narrow-BERT", setting)
    flags = ["--no-peers", "--backends=eager", "--rounds=2", f"--output={tmp_path}"]
    clipping.main(["--models=narrow-BERT", *flags])
    *_, ordinary, ours = capsys.readouterr().out.splitlines()
    assert re.fullmatch(r"  ordinary, eager .* compiles in \d+ s", ordinary)
    assert re.fullmatch(r"  clipped_grad_sum, eager .* 0e\+00; compiles in \d+ s", ours)


@pytest.mark.slow
def test_the_trainers_row_runs_a_plain_and_two_private_trainers(monkeypatch):
    trainers = []

    def train(step):
        step()
        trainers.append(step.__self__)
        return 1.0

    monkeypatch.setattr(clipping_trainer, "peak_megabytes", train)
    clipping_trainer.compare(vocabulary=600, tokens=12)
    found = [
        (x.model.config.vocab_size, x.state.global_step, hasattr(x, "privacy") and x.privacy.verify)
        for x in trainers[3:]
    ]
    assert found == [(600, 2, False), (600, 2, True), (600, 2, False)]
    assert [hasattr(x, "privacy_engine") for x in trainers[3:]] == [False, True, True]
