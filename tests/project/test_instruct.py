"""The instruction-tuning experiment, end to end on a tiny model, and how it reads its data."""

import json

import dp_instruct
import instructions
import pytest
import transformers

from tests.frameworks.conftest import fresh_accelerate
from tests.frameworks.trainers import TOKENIZER, llama

__all__ = ["fresh_accelerate"]


def write(path, records, end="\n"):
    path.write_bytes("".join(json.dumps(x, ensure_ascii=False) + end for x in records).encode())
    return path


@pytest.mark.parametrize("privacy", ["--epsilon=4", "--no-privacy"])
@pytest.mark.sampled(2)
def test_a_model_learns_the_responses(tmp_path, privacy):
    for part in (TOKENIZER, llama()):
        part.save_pretrained(tmp_path / "model")
    data = write(tmp_path / "data", [{"prompt": f"{i}?", "completion": "yes"} for i in range(99)])
    places = [f"--model={tmp_path}/model", f"--data={data}", f"--output={tmp_path}"]
    sizes = ["--batch-size=30", "--steps=4", "--evaluations=1", "--learning-rate=0.1"]
    dp_instruct.main([*places, *sizes, "--delta=1e-3", "--seed=0", "--float32", privacy])
    first, last = json.loads((tmp_path / "record.json").read_text())["points"]
    assert last["loss"] < first["loss"] - 0.1
    assert last["epsilon"] == (None if privacy == "--no-privacy" else pytest.approx(4, abs=0.01))
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()


@pytest.mark.parametrize(
    ("template", "prompt"), [(None, "ab\n"), ("<{{messages[0].content}}>", "<ab>")]
)
def test_only_the_response_is_labelled(template, prompt):
    tokenizer = transformers.ByT5Tokenizer(chat_template=template)
    example = dp_instruct.tokenized(instructions.Pair("ab", "cd"), tokenizer, 99)
    assert tokenizer.decode(example["input_ids"]) == f"{prompt}cd</s>"
    assert example["labels"] == [-100] * len(prompt) + example["input_ids"][-3:]


def test_the_usual_field_names_are_read(tmp_path):
    records = [
        {"prompt": "Ü\u2028?", "completion": "é"},
        {"instruction": "Add", "input": "1 2", "output": "3"},
        {"instruction": "Why", "context": "", "response": "So", "category": "qa"},
    ]
    pairs = instructions.read_json(write(tmp_path / "data", records, end="\r\n\r\n"))
    assert pairs == [("Ü\u2028?", "é"), ("Add\n\n1 2", "3"), ("Why", "So")]


ROLES = ["system", "user", "assistant", "user", "assistant"]
TURNS = [{"role": role, "content": text} for role, text in zip(ROLES, "sabcd", strict=True)]


@pytest.mark.parametrize(
    "record",
    [
        {"system": "s", "history": [["a", "b"]], "instruction": "c", "output": "d"},
        {"messages": TURNS},
        {"prompt": TURNS[:4], "completion": TURNS[4:]},
    ],
)
def test_a_conversation_in_an_array_is_read_whole(tmp_path, record):
    (path := tmp_path / "data.json").write_text(json.dumps([record], indent=2), "utf-8-sig")
    (pair,) = instructions.read_json(path)
    assert pair == (TURNS[:4], "d")
    tokenizer = transformers.ByT5Tokenizer()
    example = dp_instruct.tokenized(pair, tokenizer, 99)
    assert tokenizer.decode(example["input_ids"]) == "s\na\nb\nc\nd</s>"


def test_an_answer_that_looks_like_a_date_stays_text(tmp_path):
    records = [{"prompt": "When?", "completion": x} for x in ("1969-07-20", "Later")]
    pairs = instructions.read_json(write(tmp_path / "data [1].jsonl", records))
    assert [pair.response for pair in pairs] == ["1969-07-20", "Later"]


@pytest.mark.parametrize("text", ["", "prompt,completion\na,b\n", '{"prompt": "a", "comp'])
def test_a_file_that_is_not_json_is_named(tmp_path, text):
    (path := tmp_path / "data").write_text(text)
    with pytest.raises(ValueError, match=r"cannot read .*data: .* must hold JSON objects"):
        instructions.read_json(path)


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"prompt": "a"}, "found it in none"),
        ({"prompt": "a", "output": "b", "response": "c"}, r"found it in \['output', 'response'\]"),
        ({"messages": [{"role": "user"}]}, "role and content must be text"),
        ({"messages": [{"role": "user", "content": "a"}]}, "must end with the assistant's answer"),
        ({"prompt": "a", "output": "b", "history": ["c"]}, "history must be a list of"),
    ],
)
def test_a_bad_record_is_named_by_its_number(tmp_path, record, words):
    path = write(tmp_path / "data", [{"prompt": "a", "completion": "b"}, record])
    with pytest.raises(ValueError, match=f"record 2: .*{words}"):
        instructions.read_json(path)


def test_the_default_data_are_docstrings(monkeypatch):
    monkeypatch.setattr("sys.stdlib_module_names", frozenset({"heapq", "json"}))
    pairs = dict(instructions.from_docstrings())
    assert pairs["Describe heapq.heapify."].startswith("Transform list into a heap")
    assert "Describe json.encoder.JSONEncoder.encode." in pairs
