"""On the route through JAX, CPU tensors pass between torch and JAX without a copy."""

import gc
import re
import weakref

import pytest
import torch
import torch.utils.checkpoint

import torch_bridge
from jaxattn._testing import cases
from tests.bridge.attention import VIEWS
from torch_bridge._attention import dlpack, through_jax


@pytest.fixture(autouse=True)
def through_jaxs_custom_calls(monkeypatch):
    monkeypatch.setenv("JAXATTN_BRIDGE", "jax")


SHAREABLE = {"contiguous": lambda x: x} | {
    name: view for name, view in VIEWS.items() if name != "strided_last_axis"
}


@pytest.mark.parametrize("view", SHAREABLE.values(), ids=SHAREABLE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_both_passes_read_and_write_torchs_own_memory(monkeypatch, view, dtype):
    seen, layouts, program_for, call = (
        [],
        {},
        through_jax.program_for,
        through_jax.XlaProgram.__call__,
    )

    def note_layouts(step, implementation, device, inputs, outputs):
        layouts.update(inputs + outputs)
        return program_for(step, implementation, device, inputs, outputs)

    def spy(program, buffers):
        results = call(program, buffers)
        addresses = {
            name: x.unsafe_buffer_pointer() + layouts[name].offset * x.dtype.itemsize
            for name, x in (buffers | results).items()
            if name != "stats"
        }
        seen.append((addresses, program.executable.as_text()))
        return results

    monkeypatch.setattr(through_jax, "program_for", note_layouts)
    monkeypatch.setattr(through_jax.XlaProgram, "__call__", spy)
    names = ("query", "key", "value", "out_grad")
    tensors = {
        name: view(torch.randn(2, 6, 37, 32, dtype=dtype)).requires_grad_() for name in names
    }
    *inputs, out_grad = tensors.values()
    tensors["out"] = torch_bridge.scaled_dot_product_attention(*inputs)
    grads = torch.autograd.grad(tensors["out"], inputs, out_grad)
    tensors |= {f"{name}_grad": x for name, x in zip(names, grads, strict=False)}

    assert [len(addresses) for addresses, _ in seen] == [4, 8]
    for addresses, program in seen:
        assert addresses == {name: tensors[name].data_ptr() for name in addresses}
        assert cases.kernel_calls(program) == ["cpu"]
        operations = set(re.findall(r"[\])}] ([a-z-]+)\(", program))
        assert "custom-call" in operations
        assert operations <= {"parameter", "custom-call", "get-tuple-element", "tuple", "bitcast"}


@pytest.mark.parametrize("view", ["contiguous", "transposed"])
def test_results_are_laid_out_like_the_inputs(view):
    x = SHAREABLE[view](torch.randn(2, 6, 37, 32)).requires_grad_()
    out = torch_bridge.scaled_dot_product_attention(x, x.detach(), x.detach())
    assert out.stride() == torch.autograd.grad(out, x, out)[0].stride() == x.stride()


def test_storage_that_xla_cannot_share_is_still_right():
    x = torch.frombuffer(bytearray(4 * 161), dtype=torch.float32, offset=4).view(2, 10, 8).normal_()
    attend = torch_bridge.scaled_dot_product_attention
    assert torch.equal(attend(x, x, x), attend(x.clone(), x.clone(), x.clone()))


def test_the_backward_pass_imports_only_the_output_gradient(monkeypatch, device):
    imported, share = [], dlpack.share
    monkeypatch.setattr(dlpack, "share", lambda x, at: imported.append(x) or share(x, at))
    x = torch.randn(2, 3, 10, 8, device=device, requires_grad=True)
    out = torch_bridge.scaled_dot_product_attention(x, x, x)
    first = torch.autograd.grad(out, x, out, retain_graph=True)
    assert len(imported) == 3 + 1
    assert torch.equal(*first, *torch.autograd.grad(out, x, out))
    assert len(imported) == 3 + 1 + 6


def test_a_checkpoint_still_frees_the_inputs():
    storages = []

    def attend(x):
        storages.append(weakref.ref((x := x * 2).untyped_storage()))
        return torch_bridge.scaled_dot_product_attention(x, x, x).sin()

    x = torch.randn(2, 10, 8, requires_grad=True)
    out = torch.utils.checkpoint.checkpoint(attend, x, use_reentrant=False)
    torch_bridge.scaled_dot_product_attention(x, x, x)  # JAX lets go of buffers in its next call.
    gc.collect()
    assert out.requires_grad
    assert storages[0]() is None
