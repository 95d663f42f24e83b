"""What the tutorials and recipes say in prose. test_docs.py runs their snippets."""

import re

import pytest
import torch

from jaxattn import __main__ as commands
from tests.support import ROOT


@pytest.fixture
def follow(tmp_path, monkeypatch, lenient_promotion):
    """Runs a page's snippets, and returns the page and their variables."""

    def run(name):
        page, variables = (ROOT / "docs" / name).read_text(), {}
        exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), variables)
        return page, variables

    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_tutorial_quotes_its_own_plan_and_report(follow, framework, capsys, tmp_path):
    page, variables = follow(f"tutorial-{framework}.md")
    assert " ".join(re.findall("^> (.*)", page, re.M)).split() == str(variables["report"]).split()
    assert len(list(tmp_path.glob("norms-*.png"))) == 2

    ((command, table),) = re.findall(r"\$ python -m jaxattn (.*?)\n(.*?)```", page, re.DOTALL)
    commands.main(command.split())
    assert table in capsys.readouterr().out


def test_the_augmentation_recipe_clips_the_mean_gradient_of_the_views(follow):
    _, variables = follow("recipes/augmentation-multiplicity.md")
    model, optimizer = variables["model"], variables["optimizer"]
    views, labels = variables["batch"]
    optimizer.backward(variables["loss_fn"], (views[:1], labels[:1]))
    losses = [torch.nn.functional.cross_entropy(model(x[None]), labels[:1]) for x in views[0]]
    grads = torch.autograd.grad(sum(losses) / len(losses), list(model.parameters()))
    torch.testing.assert_close(
        optimizer.norms[0], torch.nn.utils.get_total_norm(grads), rtol=1e-4, atol=0
    )
