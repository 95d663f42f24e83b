"""The PyTorch experiments, end to end on tiny models, and how they read their data."""

import io
import json
import tarfile

import dp_gpt2
import dp_vit
import images
import numpy as np
import pytest
import transformers

from tests.bridge.models import tiny_vit
from tests.project.pictures import save

pytestmark = pytest.mark.filterwarnings("ignore:Optimal order is the")
TEXT = "Ünïcode “text”,\nin lines.\n"


def run(experiment, folder, *flags):
    experiment.main([f"--model={folder}/model", f"--output={folder}", "--delta=1e-3", *flags])
    assert (folder / "plot.png").read_bytes().startswith(b"\x89PNG")
    record = json.loads((folder / "record.json").read_text())
    epsilons = [point["epsilon"] for point in record["points"]]
    assert epsilons[0] == 0
    assert epsilons == sorted(epsilons)
    assert 0 <= record["settings"]["epsilon"] - epsilons[-1] <= 0.01
    return record


@pytest.mark.filterwarnings("ignore:target_delta is")  # A large one lets a short run learn.
def test_a_vit_learns_the_digits(tmp_path):
    tiny_vit().save_pretrained(tmp_path / "model")
    flags = [
        "--size=8",
        "--epochs=1",
        "--learning-rate=0.05",
        "--train=all",
        "--epsilon=2",
        "--seed=123456",
    ]
    record = run(dp_vit, tmp_path, *flags)
    assert record["points"][-1]["accuracy"] > 2 * record["points"][0]["accuracy"]
    assert record["settings"]["seeded"]
    assert "123456" not in json.dumps(record)


@pytest.mark.slow
def test_a_gpt2_learns_a_text(tmp_path):
    tokenizer = transformers.ByT5Tokenizer()
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer), n_embd=16, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1
    )
    for part in (tokenizer, transformers.GPT2LMHeadModel(config)):
        part.save_pretrained(tmp_path / "model")
    (tmp_path / "text").write_text(TEXT * 150, "utf-8")
    flags = [f"--text={tmp_path}/text", "--length=8", "--learning-rate=0.03", "--epsilon=2"]
    points = run(dp_gpt2, tmp_path, *flags, "--seed=0")["points"]
    assert points[-1]["loss"] < points[0]["loss"] - 0.3


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "text").write_text(TEXT, encoding, newline=newline)
    assert dp_gpt2.read_text(tmp_path / "text", "utf-8") == TEXT


@pytest.mark.parametrize(("text", "encoding"), [(TEXT, "cp1252"), ("plain", "utf-16-le")])
def test_an_unmarked_encoding_is_asked_for(tmp_path, text, encoding):
    (tmp_path / "text").write_text(text, encoding)
    with pytest.raises(ValueError, match=r"is not utf-8.*give its --encoding"):
        dp_gpt2.read_text(tmp_path / "text", "utf-8")
    assert dp_gpt2.read_text(tmp_path / "text", encoding) == text


def test_windows_do_not_overlap():
    assert sorted(dp_gpt2.windows_of(list(range(43)), 3, 99).flatten()) == list(range(40))
    with pytest.raises(ValueError, match="must fill ten windows of 4 tokens, got 39"):
        dp_gpt2.windows_of(list(range(39)), 3, 99)


def test_images_without_classes_are_refused(tmp_path, capsys):
    for i in range(6):
        save(tmp_path / f"{i}.png")
    with pytest.raises(SystemExit):
        dp_vit.main([f"--images={tmp_path}"])
    assert "all in a subfolder for each class" in capsys.readouterr().err


def test_cifar10_is_fetched_once_and_read(tmp_path, monkeypatch):
    rows = np.random.default_rng(0).integers(10, size=(3, 3073), dtype=np.uint8)
    with tarfile.open(source := tmp_path / "source.tar.gz", "w:gz") as archive:
        for name, part in {"data_batch_1.bin": rows[:2], "test_batch.bin": rows[2:]}.items():
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size = part.size
            archive.addfile(member, io.BytesIO(part.tobytes()))
    monkeypatch.setattr(images, "CIFAR10_URL", source.as_uri())
    images.load_cifar10(path := tmp_path / "data/cifar.tar.gz")
    source.unlink()
    training, held_out = images.load_cifar10(path)
    assert [[x.label for x in part] for part in (training, held_out)] == [
        [*rows[:2, 0]],
        [rows[2, 0]],
    ]
    assert held_out[0].image.getpixel((5, 1)) == tuple(rows[2, 1 + 32 + 5 :: 1024])

    with pytest.raises(ValueError, match="cannot fetch"):
        images.load_cifar10(tmp_path / "data/other.tar.gz")
    assert list(path.parent.iterdir()) == [path]
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(ValueError, match="cannot read"):
        images.load_cifar10(path)
