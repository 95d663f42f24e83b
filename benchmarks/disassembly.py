"""Reads a cubin's machine code with nvdisasm, and finds the paths through a kernel's main loop."""

import functools
import importlib.util
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

PRODUCTS = ("HMMA", "HGMMA")  # mma.sync and wgmma.
_LINE = re.compile(r"^(\.L\w+):|^\s+/\*\w+\*/\s+(@\S+)?\s*([A-Z]\S*)([^;]*);", re.MULTILINE)


class Instruction(NamedTuple):
    opcode: str  # With its modifiers, as in LDG.E.128.
    operands: str
    successors: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]


Code = list[Instruction]


class Loop(NamedTuple):
    """One iteration of a loop, on its two extreme paths that skip no product, copy or softmax."""

    shortest: Code
    longest: Code


def disassemble(image: bytes) -> dict[str, Code]:
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(image)
        command = [str(_nvdisasm()), "--print-code", "--no-dataflow", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    _, *sections = re.split(r"^\.text\.(\w+):", text, flags=re.MULTILINE)
    return dict(zip(sections[::2], map(parse, sections[1::2]), strict=True))


def parse(listing: str) -> Code:
    lines: list[tuple[str, str, str]] = []
    labels = {}
    for label, predicate, opcode, operands in _LINE.findall(listing):
        if label:
            labels[label] = len(lines)
        else:
            lines.append((predicate, opcode, operands.strip()))

    code = []
    for index, (predicate, opcode, operands) in enumerate(lines):
        name = opcode.partition(".")[0]
        successors = [labels[re.findall(r"\.L\w+", operands)[0]]] if name == "BRA" else []
        conditional = predicate or "," in operands
        if name not in ("BRA", "EXIT", "RET") or conditional:
            successors.append(index + 1)
        code.append(Instruction(opcode, operands, tuple(successors)))
    return code


def count(code: Code, *names: str) -> int:
    return sum(instruction.name in names for instruction in code)


def main_loop(code: Code) -> Loop:
    """Returns the innermost loop that has both matrix products and a barrier."""
    back_edges = [(to, at) for at, x in enumerate(code) for to in x.successors if to <= at]
    loops = [
        (first, last)
        for first, last in back_edges
        if count(code[first:last], *PRODUCTS) and count(code[first:last], "BAR")
    ]
    first, last = min(loops, key=lambda loop: loop[1] - loop[0])
    return Loop(*(_best_path(code, first, last, sign) for sign in (-1, 1)))


def matrix_work(code: Code) -> int:
    """Counts the matrix instructions. A wgmma counts as the mma.sync that would do its work."""
    widths = [int(x.opcode.split("x")[1]) for x in code if x.name == "HGMMA"]
    return count(code, "HMMA") + sum(widths) // 8


def exponentials_during_products(iteration: Code) -> int:
    """Counts the exponentials that are issued while a wgmma is in flight."""
    in_flight, found = False, 0
    for x in iteration:
        waits_for_all = x.opcode.startswith("WARPGROUP.DEPBAR") and x.operands.endswith("0x0")
        in_flight = (in_flight or x.name == "HGMMA") and not waits_for_all
        found += in_flight and x.opcode == "MUFU.EX2"
    return found


def products_during_loads(iteration: Code) -> list[int]:
    """For each global load in a loop, the matrix instructions issued before it is waited for."""
    counts = []
    for at, load in enumerate(iteration):
        if load.name not in ("LDG", "LDGSTS"):
            continue
        later = iteration[at + 1 :] + iteration[:at]
        if load.name == "LDGSTS":
            waits = [x.name == "DEPBAR" for x in later]
        else:
            first = _registers(load)[0]
            loaded = {first + i for i in range(4 if ".128" in load.opcode else 1)}
            waits = [not loaded.isdisjoint(_registers(x)) for x in later]
        counts.append(count(later[: waits.index(True)], "HMMA"))
    return counts


def _registers(instruction: Instruction) -> list[int]:
    return [int(number) for number in re.findall(r"\bR(\d+)", instruction.operands)]


def _is_work(x: Instruction) -> bool:
    """Whether it is a product, the softmax's multiply-add, or a tile's copy (on Turing, a load)."""
    return x.name in (*PRODUCTS, "FFMA", "LDGSTS") or ".128.CONSTANT" in x.opcode


def _best_path(code: Code, first: int, last: int, length_sign: int) -> Code:
    """Returns the path with the most work. Ties go to the shortest (-1) or the longest (1)."""
    best: dict[int, tuple[tuple[int, int], list[int]]] = {first: ((0, 0), [first])}
    for at in range(first, last):
        if at not in best:
            continue
        (work, length), path = best.pop(at)
        rank = (work + _is_work(code[at]), length + length_sign)
        for to in code[at].successors:
            if at < to <= last and (to not in best or rank > best[to][0]):
                best[to] = (rank, [*path, to])
    return [code[at] for at in best[last][1]]


@functools.cache
def _nvdisasm() -> Path:
    package = importlib.util.find_spec("nvidia")
    for folder in (package and package.submodule_search_locations) or ():
        for program in Path(folder).glob("*/bin/nvdisasm"):
            return program
    raise RuntimeError("nvdisasm was not found; install nvidia-cuda-nvdisasm")
