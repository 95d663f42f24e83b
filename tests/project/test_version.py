"""`__version__` in a checkout, in an installation, and in a bare copy of the packages."""

import re

import pytest

import jaxattn
import torch_bridge
from jaxattn._core.version import find_version
from tests.support import ROOT


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder in which release 1.2.3 is installed."""
    (info := tmp_path / "jaxattn-1.2.3.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: jaxattn\nVersion: 1.2.3\n")
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def test_both_packages_have_the_declared_version():
    (declared,) = re.findall('^version = "(.*)"$', (ROOT / "pyproject.toml").read_text(), re.M)
    assert jaxattn.__version__ == torch_bridge.__version__ == declared


def test_a_checkout_hides_an_installed_release(site):
    (checkout := site / "checkout").mkdir()
    (checkout / "pyproject.toml").write_text('[project]\nname = "jaxattn"\nversion = "4.5"')
    assert find_version(checkout) == "4.5"


@pytest.mark.parametrize("stray", [None, '[project]\nname = "x"\nversion = "9"', "[tool.x]", "]"])
def test_an_installation_reads_its_metadata_and_no_other_projects(site, stray):
    if stray:
        (site / "pyproject.toml").write_text(stray)
    assert find_version(site) == "1.2.3"


def test_a_copy_without_metadata_has_an_unknown_version(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("sys.path", [])
        assert find_version(tmp_path) == "0+unknown"
