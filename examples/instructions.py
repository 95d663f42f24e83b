"""Instructions with their responses, from a JSON file or from Python's own docstrings."""

import ast
import glob
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import datasets

Message = dict[str, str]  # A "role" and a "content".

# The names that TRL, Alpaca and Dolly give to the three parts of a record.
_INSTRUCTION = ("prompt", "instruction")
_CONTEXT = ("input", "context")
_RESPONSE = ("completion", "output", "response")


class Pair(NamedTuple):
    instruction: str | list[Message]  # The user's one turn, or the conversation so far.
    response: str

    def turns(self) -> list[Message]:
        given = self.instruction
        return [_message("user", given)] if isinstance(given, str) else given


def read_json(path: Path) -> list[Pair]:
    """Reads JSON Lines or a JSON array. Of a conversation, the last turn is the response."""
    if not path.expanduser().is_file():
        raise ValueError(f"{path} is not a file")
    pattern = glob.escape(str(path.expanduser()))
    try:
        with tempfile.TemporaryDirectory() as cache:  # No copy of private data may stay behind.
            records = datasets.Dataset.from_json(
                pattern, cache_dir=cache, keep_in_memory=True, encoding="utf-8-sig"
            )
    except Exception as error:  # Its parsers raise many kinds.
        raise ValueError(
            f"cannot read {path}: {error.__cause__ or error!r}. It must hold JSON objects such as "
            '{"prompt": "...", "completion": "..."}, one to a line or in an array, in UTF-8'
        ) from None
    pairs = []
    for number, record in enumerate(records, 1):
        try:
            pairs.append(_pair_of(record))
        except ValueError as error:
            raise ValueError(f"{path}, record {number}: {error}") from None
    return pairs


def _pair_of(record: dict[str, Any]) -> Pair:
    turns = [_message("system", record["system"])] if record.get("system") else []
    for exchange in record.get("history") or ():
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise ValueError("history must be a list of [instruction, response] pairs")
        turns += map(_message, ("user", "assistant"), exchange)
    if record.get("messages"):
        turns += _messages(record["messages"], "user")
    else:
        instruction = _messages(_field(record, _INSTRUCTION), "user")
        if context := _field(record, _CONTEXT, required=False):
            instruction[-1]["content"] += "\n\n" + _message("user", context)["content"]
        turns += instruction + _messages(_field(record, _RESPONSE), "assistant")
    *earlier, last = turns
    if last["role"] != "assistant" or not earlier:
        raise ValueError("a conversation must end with the assistant's answer to an earlier turn")
    is_one_turn = [turn["role"] for turn in earlier] == ["user"]
    return Pair(earlier[0]["content"] if is_one_turn else earlier, last["content"])


def _field(record: dict[str, Any], names: tuple[str, ...], required: bool = True) -> Any:
    found = [name for name in names if record.get(name) not in (None, "", [])]
    if len(found) > 1 or (required and not found):
        raise ValueError(f"expected text in one of {names}, found it in {found or 'none'}")
    return record[found[0]] if found else None


def _messages(given: Any, role: str) -> list[Message]:
    """A field holds one turn's text, or a list of turns with their own roles."""
    if isinstance(given, list) and all(isinstance(x, dict) for x in given):
        return [_message(x.get("role"), x.get("content")) for x in given]
    return [_message(role, given)]


def _message(role: Any, content: Any) -> Message:
    if not isinstance(role, str) or not isinstance(content, str):
        raise ValueError(f"role and content must be text, got {role!r} and {content!r:.60}")
    return {"role": role, "content": content}


def from_docstrings() -> list[Pair]:
    """Asks what each public function and method of the standard library does.

    A response is the first paragraph of its docstring, if that is one line; no two are the same.
    Python's contributors wrote them, and the Python Software Foundation licenses them.
    """
    root = Path(sysconfig.get_path("stdlib"))
    pairs: dict[str, Pair] = {}
    for package in sorted(sys.stdlib_module_names - {"idlelib", "lib2to3", "turtledemo"}):
        for path in sorted([*root.glob(f"{package}.py"), *root.glob(f"{package}/**/*.py")]):
            parts = path.relative_to(root).with_suffix("").parts
            if not {"test", "tests"} & set(parts):
                module = ".".join(parts).removesuffix(".__init__")
                for pair in _documented(ast.parse(path.read_bytes()), module):
                    pairs.setdefault(pair.response, pair)
    return list(pairs.values())


def _documented(scope: ast.Module | ast.ClassDef, prefix: str) -> list[Pair]:
    pairs = []
    for node in scope.body:
        if isinstance(node, ast.ClassDef):
            pairs += _documented(node, f"{prefix}.{node.name}")
        elif isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
            summary = (ast.get_docstring(node) or "").split("\n\n")[0].strip()
            if summary and "\n" not in summary:
                pairs.append(Pair(f"Describe {prefix}.{node.name}.", summary))
    return pairs
