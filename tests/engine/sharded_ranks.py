"""One rank of test_sharding.py, or the single process that it is compared with."""

import sys
import warnings

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from opacus.utils.batch_memory_manager import wrap_data_loader
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils import data

import torch_bridge
from tests.per_sample.heads import count_every_head_as_large

# 23 rows and 3 heads do not divide by two ranks.
SIZES = {"vocab_size": 23, "hidden_size": 12, "intermediate_size": 10, "num_attention_heads": 3}
LAYERS = 3


def loss_fn(model, tokens):
    return model(tokens, labels=tokens).loss


def uneven_loss(model, tokens):
    """It reads a weight outside its module, and some examples run the model twice."""
    loss = loss_fn(model, tokens) + model.model.layers[1].mlp.up_proj.weight.square().sum()
    return loss + loss_fn(model, tokens.flip(1)) if tokens[0, 0] % 2 else loss


class Training:
    def __init__(self, case, device, seed=0):
        self.case, self.device = case, device
        torch.manual_seed(0)
        tokens = torch.randint(SIZES["vocab_size"], (12, 5))
        config = transformers.LlamaConfig(
            **SIZES, num_hidden_layers=LAYERS, tie_word_embeddings=True, use_cache=False
        )
        model = transformers.LlamaForCausalLM(config).to(device)
        self.layers = model.model.layers
        if case.get("lora"):
            model.gradient_checkpointing_enable()
            lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
            model = peft.get_peft_model(model, lora)
        if dist.is_initialized():
            self._shard(model, **case.get("sharding", {}))
        elif case.get("sharding", {}).get("mp_policy"):
            model.forward = torch.autocast(device, torch.bfloat16)(model.forward)
        trained = [p for p in model.parameters() if p.requires_grad]
        self.engine = torch_bridge.dp.PrivacyEngine(accountant="rdp", seed=seed)
        self.model, self.optimizer, self.loader = self.engine.make_private(
            module=model,
            optimizer=torch.optim.SGD(trained, lr=0.1, momentum=0.9),
            data_loader=data.DataLoader(tokens, 2),
            **{"noise_multiplier": 0.05, "max_grad_norm": 0.5, "verify": False}
            | case.get("options", {}),
        )
        self.sizes = []

    def _shard(self, model, mesh=(2,), whole=False, **options):
        names = ("replica", "shard")[-len(mesh) :]
        options["mesh"] = init_device_mesh(self.device, mesh, mesh_dim_names=names)
        for layer in self.layers:
            fsdp.fully_shard(layer, **options)
        ignored = {model.model.norm.weight} if whole else None
        fsdp.fully_shard(model, ignored_params=ignored, **options)

    def steps(self, count):
        with pytest.MonkeyPatch.context() as patch:
            if self.case.get("large head") and dist.is_initialized():
                count_every_head_as_large(patch)
            return self._steps(count)

    def _steps(self, count):
        loader = self.loader
        if self.case.get("in_parts"):
            loader = wrap_data_loader(
                data_loader=loader, max_batch_size=1, optimizer=self.optimizer
            )
        target = self.engine.state_dict()["jaxattn"]["steps"] + count
        for tokens in loader:
            self.sizes.append(len(tokens))
            self.optimizer.zero_grad()
            if len(tokens):
                self.optimizer.backward(self.case.get("loss", loss_fn), tokens.to(self.device))
            self.optimizer.step()
            if self.case.get("evaluates"):
                with torch.no_grad():
                    self.model(torch.ones(1, 3, dtype=torch.long, device=self.device))
            if self.engine.state_dict()["jaxattn"]["steps"] == target:
                break
        return self

    def weights(self):
        state = self.model.state_dict()
        return {
            n: (x.full_tensor() if isinstance(x, DTensor) else x).cpu() for n, x in state.items()
        }

    def checkpoint(self, path):
        return {"path": path, "module": self.model, "optimizer": self.optimizer}


ADAPTIVE = {
    "clipping": "adaptive",
    "target_unclipped_quantile": 0.5,
    "clipbound_learning_rate": 0.2,
    "max_clipbound": 10,
    "min_clipbound": 0.01,
    "unclipped_num_std": 1,
}
CASES = {
    "plain": {"options": {"verify": True}, "evaluates": True},
    "microbatches": {"options": {"microbatch_size": 1, **ADAPTIVE}},
    "parts": {"in_parts": True, "options": {"clipping": "per_layer"}},
    "checkpointed LoRA": {"lora": True, "large head": True},
    "tied head in tiles": {"large head": True},
    "uneven passes": {"loss": uneven_loss},
    "hybrid": {"sharding": {"mesh": (2, 1)}},
    "other layouts": {
        "sharding": {
            "whole": True,
            "reshard_after_forward": False,
            "shard_placement_fn": lambda p: Shard(p.ndim - 1),
        }
    },
    "bfloat16": {"sharding": {"mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16)}},
}


def shares(device):
    """The most layers that have memory at once, and the elements that this rank keeps."""
    run, most_layers = Training({}, device), [0]

    def count(*_):
        weights = [layer.mlp.up_proj.weight for layer in run.layers]
        with torch._C.DisableTorchFunction():
            most_layers.append(sum(x.untyped_storage().nbytes() > 0 for x in weights))

    for layer in run.layers:
        layer.register_forward_hook(count)
    run.steps(4)
    kept = {
        "parameters": list(run.model.parameters()),
        "gradients": [p.grad for p in run.model.parameters()],
        "momenta": [x["momentum_buffer"] for x in run.optimizer.state.values()],
    }
    elements = {name: sum(x.to_local().numel() for x in xs) for name, xs in kept.items()}
    return {"layers": max(most_layers), **elements}


def errors(device, folder):
    def message(function):
        try:
            function()
        except (ValueError, RuntimeError, OSError) as error:
            return str(error)

    def fails_on_rank_1(model, tokens):
        loss = loss_fn(model, tokens)
        if dist.get_rank():
            raise ValueError("a mistake in the loss")
        return loss

    run, tokens = Training({}, device), torch.ones(2, 3, dtype=torch.long, device=device)
    shard = next(run.model.parameters())
    found = {
        "loss": message(lambda: run.optimizer.backward(fails_on_rank_1, tokens)),
        "shard": message(lambda: run.optimizer.backward(lambda m, x: (shard * 2).sum(), tokens)),
        "save": message(lambda: run.engine.save_checkpoint(**run.checkpoint(f"{folder}/store/x"))),
        "groups": message(lambda: Training({"options": {"group_by": [0, 1] * 6}}, device)),
    }
    return found | {"weights": run.steps(6).weights()}


if __name__ == "__main__":
    warnings.filterwarnings("error", ".*one example at a time")
    rank, folder, backend = int(sys.argv[1]), *sys.argv[2:]
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=2)
    device = "cuda" if backend == "nccl" else "cpu"
    if device == "cuda":
        torch.cuda.set_device(rank)
    results = {"shares": shares(device), "errors": errors(device, folder)}
    for name, case in CASES.items():
        run = Training(case, device).steps(6)
        results[name] = run.weights()
        results.setdefault("sizes", run.sizes)
    first = Training({}, device).steps(3)
    first.engine.save_checkpoint(**first.checkpoint(f"{folder}/checkpoint"))
    second = Training({}, device)
    second.engine.load_checkpoint(**second.checkpoint(f"{folder}/checkpoint"))
    results["resumed"] = second.steps(3).weights()
    results["spent"] = second.engine.accountant.history
    torch.save(results, f"{folder}/{rank}.pt")
    dist.destroy_process_group()
