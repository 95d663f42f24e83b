"""How NVRTC is probed, and which flags it gets."""

import pytest

from jaxattn._backends import native
from jaxattn._backends.cuda import nvrtc


@pytest.fixture
def compilations(monkeypatch):
    """The flags of each compilation so far. Earlier probes are forgotten."""
    bindings, made = nvrtc._bindings(), []

    def record(program, count, flags, compile_program=bindings.nvrtcCompileProgram):
        made.append([flag.decode() for flag in flags])
        return compile_program(program, count, flags)

    monkeypatch.setattr(bindings, "nvrtcCompileProgram", record)
    nvrtc._obstacle.cache_clear()
    yield made
    nvrtc._obstacle.cache_clear()


def test_a_probe_compiles_once_for_each_architecture(compilations):
    for arch in (80, 90, 80, 90):
        nvrtc.require_support(arch)
    assert len(compilations) == 2


def test_an_nvrtc_that_loads_but_cannot_compile_is_unavailable(compilations, monkeypatch):
    monkeypatch.setattr(nvrtc, "_EMPTY_KERNEL", "#error broken install")
    for _ in range(2):
        with pytest.raises(native.UnavailableError, match=r"broken install.*Reinstall the cuda12"):
            nvrtc.require_support(90)
    assert len(compilations) == 1


def test_an_unknown_architecture_asks_for_an_upgrade():
    with pytest.raises(native.UnavailableError, match="cannot compile for sm990; upgrade it"):
        nvrtc.require_support(990)


@pytest.mark.parametrize(("version", "has_cache"), [((12, 8), 0), ((12, 9), 1), ((13, 0), 1)])
def test_nvrtcs_own_cache_is_off_where_it_has_one(compilations, monkeypatch, version, has_cache):
    monkeypatch.setattr(nvrtc, "_version", lambda: version)
    assert "registers" in nvrtc.compile_source(nvrtc._EMPTY_KERNEL, 90).log
    assert compilations[0].count("--no-cache") == has_cache
