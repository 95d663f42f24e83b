"""What a clipped gradient sum costs in PyTorch, beside an ordinary step and the other ways to one.

Only ours runs on a converted model, and the ordinary step on both. Inductor keeps what it has
compiled on disk, so only a first run, or a new TORCHINDUCTOR_CACHE_DIR, shows its whole time.
"""

import argparse
import copy
import functools
import json
import statistics
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import opacus
import torch
import torch.nn.functional as F
from clipping_plot import plot_costs
from clipping_tasks import BACKENDS, CHUNKED, CONVERTED, PEERS, SETTINGS, Setting, Task, bert
from measure import Ratio, peak_megabytes, raised, seconds, take_turns, write_whole

import torch_bridge

Grads = dict[str, torch.Tensor]
Step = Callable[[], Grads]
BOUND, THREADS = 0.1, torch.get_num_threads()
ORDINARY, OURS, TRAINER = "ordinary", "clipped_grad_sum", "SFTTrainer"
_CHUNK = 128  # The tokens whose logits the chunked loss holds at once.


def logits_of(model: Any, inputs: torch.Tensor) -> torch.Tensor:
    if inputs.is_floating_point():
        return model(inputs).logits
    positions = torch.arange(inputs.shape[1]).repeat(len(inputs), 1)  # Opacus needs them.
    return model(inputs, position_ids=positions).logits


def loss_fn(model: Any, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    return F.cross_entropy(logits_of(model, batch[0]).flatten(0, -2), batch[1].flatten())


def chunked_loss_fn(model: Any, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    """`loss_fn` for a decoder, by torch's own head that forms its logits in chunks."""
    hidden = model.get_decoder()(batch[0]).last_hidden_state.flatten(0, 1)
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=_CHUNK, chunking_method=None)
    head = model.get_output_embeddings().weight
    return F.linear_cross_entropy(hidden, head, batch[1].flatten(), options=options)


def trained(model: Any) -> dict[str, Any]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def ordinary(task: Task, loss: Callable[..., torch.Tensor] = loss_fn) -> Step:
    def step() -> Grads:
        loss(task.model, task[1:]).backward()
        task.model.zero_grad()
        return {}

    return step


def ours(task: Task, microbatch_size: int | None = None, loss: Any = loss_fn) -> Step:
    return lambda: (
        torch_bridge.clipped_grad_sum(
            loss, task.model, task[1:], max_grad_norm=BOUND, microbatch_size=microbatch_size
        ).grads
    )


def vmap_grad(task: Task) -> Step:
    parameters = {name: p.detach() for name, p in trained(task.model).items()}

    def loss(parameters: Grads, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        def model(*args: Any, **kwargs: Any) -> Any:
            return torch.func.functional_call(task.model, parameters, args, kwargs)

        return loss_fn(model, (inputs[None], labels[None]))

    def step() -> Grads:
        each = torch.func.vmap(torch.func.grad(loss), (None, 0, 0), randomness="different")
        grads = each(parameters, *task[1:])
        norms = torch.stack([x.flatten(1).norm(dim=1) for x in grads.values()]).norm(dim=0)
        return {n: torch.tensordot((BOUND / norms).clamp(max=1), x, 1) for n, x in grads.items()}

    return step


class ExampleLosses(torch.nn.CrossEntropyLoss):
    """Opacus' ghost mode sets the reduction to "none", and needs one loss per example."""

    def forward(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        losses = F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="none")
        losses = losses.view(len(labels), -1).mean(1)
        return losses if self.reduction == "none" else losses.mean()


def with_opacus(task: Task, mode: str) -> Step:
    model, criterion = task.model, ExampleLosses()
    private, optimizer, *rest = opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(trained(model).values(), lr=0),
        criterion=criterion,
        data_loader=torch.utils.data.DataLoader(torch.utils.data.TensorDataset(task.labels)),
        noise_multiplier=0,
        max_grad_norm=BOUND,
        poisson_sampling=False,
        grad_sample_mode=mode,
    )
    criterion = rest[0] if mode == "ghost" else criterion

    def step() -> Grads:
        criterion(logits_of(private, task.inputs), task.labels).backward()
        optimizer.accumulate() if mode == "ghost" else optimizer.clip_and_accumulate()
        grads = {name: p.summed_grad for name, p in trained(model).items()}
        optimizer.zero_grad(set_to_none=True)
        return grads

    return step


def contenders(task: Task, setting: Setting) -> dict[str, Callable[[], Step]]:
    converted = task
    if setting.has_attention:
        converted = task._replace(model=torch_bridge.convert(copy.deepcopy(task.model)))
    makers = {
        ORDINARY: lambda: ordinary(task),
        CONVERTED: lambda: ordinary(converted),
        CHUNKED: lambda: ordinary(task, chunked_loss_fn),
        OURS: lambda: ours(converted, setting.microbatch_size),
        "vmap(grad)": lambda: vmap_grad(task),
        "Opacus hooks": lambda: with_opacus(copy.deepcopy(task), "hooks"),
        "Opacus ghost": lambda: with_opacus(copy.deepcopy(task), "ghost"),
    }
    makers = {name: x for name, x in makers.items() if name in (ORDINARY, OURS, *setting.beside)}
    for backend in setting.backends:
        by_torch = torch.compile(loss_fn, backend=backend)
        by_us = torch_bridge.compile(loss_fn, backend, fullgraph=True)
        makers[f"{ORDINARY}, {backend}"] = functools.partial(ordinary, task, by_torch)
        makers[f"{OURS}, {backend}"] = functools.partial(ours, converted, None, by_us)
    return makers


def difference(grads: Grads, exact: Grads) -> str:
    size = torch.stack([x.norm() for x in exact.values()]).norm()
    return f"{torch.stack([(grads[n] - x).norm() for n, x in exact.items()]).norm() / size:.0e}"


def compile_steps(steps: dict[str, Step], backends: tuple[str, ...]) -> dict[str, str]:
    """Runs each compiled step once, and returns how long that took, and how far ours is off."""

    def seeded(name: str) -> Grads:
        torch.manual_seed(0)
        return steps[name]()

    torch.compiler.reset()
    names = [f"{kind}, {backend}" for backend in backends for kind in (ORDINARY, OURS)]
    notes = {name: f"compiles in {seconds(steps[name]):.0f} s" for name in names}
    is_random = difference(steps[OURS](), steps[OURS]()) != "0e+00" if backends else False
    for backend in backends:
        if backend == "eager" or not is_random:  # Inductor draws other dropout masks.
            name = f"{OURS}, {backend}"
            notes[name] = f"{difference(seeded(name), seeded(OURS))}; {notes[name]}"
    return notes


def without_dropout(task: Task) -> Task:
    for module in task.model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return task


def errors_against_ours(setting: Setting) -> dict[str, str]:
    """A peer that fails is left out of the timing, and its row gives the reason."""
    if not (peers := [name for name in setting.beside if name in PEERS]):
        return {}
    makers = contenders(without_dropout(setting.make_task(2)), setting._replace(backends=()))
    exact, errors = makers[OURS]()(), {}
    for name in peers:
        try:
            errors[name] = difference(makers[name]()(), exact)
        except Exception as error:
            errors[name] = raised(error)
    return errors


def compare(name: str, arguments: argparse.Namespace) -> dict[str, Ratio]:
    """Prints a model's table, and returns each contender's time over the ordinary step's."""
    setting = SETTINGS[name]
    setting = setting._replace(backends=(*filter(arguments.backends.count, setting.backends),))
    if not arguments.peers:
        setting = setting._replace(beside=tuple(x for x in setting.beside if x not in PEERS))
    torch.set_num_threads(setting.threads or THREADS)
    errors = errors_against_ours(setting)
    task = setting.make_task(arguments.batch_size or setting.batch_size)
    makers = contenders(task, setting)
    steps = {n: make() for n, make in makers.items() if "raises" not in errors.get(n, "")}
    steps[OURS]()  # Loads the kernels.
    notes = errors | compile_steps(steps, setting.backends)
    peaks = {contender: peak_megabytes(step) for contender, step in steps.items()}
    own = {contender: step for contender, step in steps.items() if contender not in errors}
    times = take_turns(own, arguments.rounds or setting.rounds)
    usual = statistics.median(times[ORDINARY])
    ratios = {contender: Ratio.of(x, times[ORDINARY]) for contender, x in times.items()}
    if peers := {contender: steps[contender] for contender in errors if contender in steps}:
        peer_rounds = arguments.peer_rounds or max(5, setting.rounds // 4)
        times = take_turns(peers | {ORDINARY: steps[ORDINARY]}, peer_rounds)
        ratios |= {contender: Ratio.of(times[contender], times[ORDINARY]) for contender in peers}
    gradient = sum(4e-6 * p.numel() for p in trained(task.model).values())
    print(f"\n{name}: an ordinary step takes {usual:.3f} s and {peaks[ORDINARY]:.0f} MB", end="")
    print(f", and a float32 gradient {gradient:.0f} MB")
    print(f"  {'':28}{'time (quartiles)':20}{'memory':8}difference from ours")
    for contender in makers:
        time, memory = "", ""
        if contender in steps:
            time = str(ratios[contender])
            memory = f"{peaks[contender] / max(peaks[ORDINARY], 1):.2f}"
        print(f"  {contender:28}{time:20}{memory:8}{notes.get(contender, '')}", flush=True)
    return ratios


def microbatches() -> None:
    torch.set_num_threads(THREADS)
    print("\nBERT-6 in microbatches of 4")
    for batch in (4, 8, 24):
        task = bert(batch)
        torch_bridge.convert(task.model)
        print(f"  batch {batch:3}: {peak_megabytes(ours(task, 4)):.0f} MB")


def main(argv: list[str] | None = None) -> None:
    parser, names = argparse.ArgumentParser(description=__doc__), [*SETTINGS, TRAINER]
    parser.add_argument("--models", nargs="*", choices=names, default=names)
    parser.add_argument("--batch-size", type=int, help="in place of each model's own")
    parser.add_argument("--rounds", type=int, help="in place of each model's own")
    parser.add_argument("--peer-rounds", type=int, help="by default a quarter as many, or five")
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument(
        "--backends", nargs="*", choices=BACKENDS, default=BACKENDS, help="for the narrow models"
    )
    parser.add_argument("--output", type=Path, default=Path("build/bench"), help="a folder")
    arguments = parser.parse_args(argv)
    warnings.filterwarnings("ignore", "Secure RNG|Full backward hook|There is a perf|In CPU autoc")
    torch.manual_seed(0)
    ratios = {}
    for name in filter(SETTINGS.__contains__, arguments.models):
        ratios[name] = compare(name, arguments)
        write_whole(arguments.output / "clipping.json", json.dumps(ratios, indent=1))
    with_peers = {name: x for name, x in ratios.items() if PEERS[-1] in SETTINGS[name].beside}
    if arguments.peers and with_peers:
        plot_costs(with_peers, arguments.output / "clipping.svg")
    if TRAINER in arguments.models:
        import clipping_trainer  # TRL takes seconds to import.

        torch.set_num_threads(THREADS)
        peaks = json.dumps(clipping_trainer.compare(), indent=1)
        write_whole(arguments.output / "trainer_megabytes.json", peaks)
    if arguments.peers and "BERT-6" in arguments.models:
        microbatches()


if __name__ == "__main__":
    main()
