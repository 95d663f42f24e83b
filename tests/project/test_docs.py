import ast
import importlib
import re

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SNIPPETS = {
    page.stem: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES
}


@pytest.mark.usefixtures("lenient_promotion")
@pytest.mark.parametrize("page", [name for name, snippets in SNIPPETS.items() if snippets])
def test_a_pages_snippets_run_and_print_what_they_say(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(SNIPPETS[page])
    if "import nnx" in code:
        pytest.importorskip("flax.nnx", exc_type=ImportError)  # It lags behind the newest jax.
    exec(code, {})
    promised = re.findall(r"^print\(.*\)  # (.*)$", code, re.MULTILINE)
    assert promised
    assert capsys.readouterr().out.splitlines() == promised


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_troubleshooting_quotes_messages_that_exist():
    """A row for one of our messages begins with a quote, in which "..." stands for a value."""
    files = [*(ROOT / "jaxattn").rglob("*.py"), *(ROOT / "torch_bridge").rglob("*.py")]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    source = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    source += "".join(file.read_text() for file in ROOT.glob("*_ffi/**/*.[ch]*"))

    cells = re.findall(r'^\| (".*?) \|', (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    quotes = [quote for cell in cells for quote in re.findall('"(.*?)"', cell)]
    assert quotes
    assert [part for quote in quotes for part in quote.split(" ... ") if part not in source] == []


@pytest.mark.parametrize(
    "package", ["jaxattn", "jaxattn.dp", "jaxattn.flax", "torch_bridge", "torch_bridge.dp"]
)
def test_the_reference_has_every_public_name(package):
    reference = (ROOT / "docs/api.md").read_text()
    names = importlib.import_module(package).__all__
    assert [name for name in names if f":: {package}.{name}" not in reference] == []
