"""The examples' image folders, as people lay them out."""

import numpy as np
import pytest
from images import load_folder, load_for_training
from PIL import Image

from tests.project.pictures import PICTURE, save


def fill(root, *folders, count=3):
    for folder in folders:
        for i in range(count):
            save(root / folder / f"{i}.png")


def labels_by_folder(examples):
    return {example.name.rpartition("/")[0]: example.label for example in examples}


def test_subfolders_are_classes_and_take_turns(tmp_path):
    for name in ("cat/1.png", "cat/2.PNG", "cat/more/3.bmp", "chien é/a b.jpeg"):
        save(tmp_path / name)
    assert [(e.name, e.label) for e in load_folder(tmp_path, 3)] == [
        ("cat/1.png", 0),
        ("chien é/a b.jpeg", 1),
        ("cat/2.PNG", 0),
    ]
    save(tmp_path / "loose.png")
    assert [e.label for e in load_folder(tmp_path, 99)] == [None] * 5


def test_clutter_is_skipped(tmp_path, capsys):
    save(tmp_path / "a.png")
    (tmp_path / "__MACOSX").mkdir()
    for name in ("._a.png", ".DS_Store", "__MACOSX/a.png", "notes.txt", "paper.pdf"):
        (tmp_path / name).write_text("not an image")
    assert [e.name for e in load_folder(tmp_path, 8)] == ["a.png"]
    assert capsys.readouterr().err.count("skipping") == 2


def test_pictures_read_as_a_viewer_shows_them(tmp_path):
    grey, exif = Image.fromarray(PICTURE), Image.Exif()
    exif[0x0112] = 6  # Orientation: turn it clockwise.
    save(tmp_path / "turned.png", grey.transpose(Image.Transpose.ROTATE_90), exif=exif)
    save(tmp_path / "16-bit.png", Image.fromarray(PICTURE.astype(np.uint16) * 257))
    save(tmp_path / "palette.gif")
    save(tmp_path / "cmyk.tiff", grey.convert("CMYK"))
    save(
        tmp_path / "ink on glass.png",
        Image.fromarray(np.stack([0 * PICTURE, 255 - PICTURE], axis=-1)),
    )
    examples = load_folder(tmp_path, 8)
    assert len(examples) == 5
    for example in examples:
        np.testing.assert_array_equal(example.image, np.stack([PICTURE] * 3, axis=-1), example.name)


def test_a_bad_folder_is_named(tmp_path):
    with pytest.raises(ValueError, match="absent is not a folder"):
        load_folder(tmp_path / "absent", 8)
    with pytest.raises(ValueError, match="holds no images"):
        load_folder(tmp_path, 8)
    save(tmp_path / "cut.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:50])
    with pytest.raises(ValueError, match=r"cannot read .*cut\.png"):
        load_folder(tmp_path, 8)


@pytest.mark.parametrize(
    ("train", "held_out"),
    [
        ("train", "val"),
        ("Training", "Test"),
        ("zip/seg_train", "zip/seg_test"),
        ("train2", "dev2"),
        ("TrainSet", "TestSet"),
        ("trainset", "valset"),
    ],
)
def test_splits_are_not_classes(tmp_path, train, held_out):
    fill(tmp_path, f"{train}/cat", f"{train}/caf\u00e9", f"{train}/dog")
    fill(tmp_path, f"{held_out}/cafe\u0301", f"{held_out}/dog")
    training, tests = load_for_training(tmp_path)
    assert [e.label for e in training] == [0, 1, 2] * 3
    assert [e.label for e in tests] == [0, 2] * 3
    assert all(e.name.startswith(held_out) for e in tests)
    assert [e.name for e in load_folder(tmp_path)] == [e.name for e in training + tests]


@pytest.mark.parametrize(
    ("splits", "loose"),
    [(["training_set", "test_set"], "single_prediction"), (["train"], "unlabeled")],
)
def test_a_folder_without_classes_beside_the_splits_is_skipped(tmp_path, capsys, splits, loose):
    fill(tmp_path, loose, *(f"{split}/{name}" for split in splits for name in ("cat", "dog")))
    training, _ = load_for_training(tmp_path)
    assert labels_by_folder(training) == {f"{splits[0]}/cat": 0, f"{splits[0]}/dog": 1}
    printed = capsys.readouterr()
    assert printed.out == "classes: cat, dog\n"
    assert printed.err == f"skipping {tmp_path / loose}: it is in no split\n"


def test_the_held_out_set_is_the_first_labelled_split_or_a_fifth(tmp_path):
    fill(tmp_path, "train/cat", "train/dog", "test", count=5)
    training, tests = load_for_training(tmp_path)
    assert (len(training), len(tests)) == (8, 2)
    assert labels_by_folder(training + tests) == {"train/cat": 0, "train/dog": 1}
    fill(tmp_path, "valid/dog")
    assert labels_by_folder(load_for_training(tmp_path)[1]) == {"valid/dog": 1}


@pytest.mark.parametrize(
    "names", [("bus", "train"), ("bullet_train", "freight_train"), ("cup", "test_tube", "train")]
)
def test_a_class_may_be_called_train(tmp_path, names):
    fill(tmp_path, *names)
    assert labels_by_folder(load_folder(tmp_path)) == {name: i for i, name in enumerate(names)}


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["train/a", "val/a", "extra/a"], "cannot tell splits from classes .* extra, train, val"),
        (["train", "unlabeled"], "cannot tell splits from classes"),
        (["learn/a", "learn/b", "check/a", "check/b"], "cannot tell splits from classes"),
        (["a/train", "a/test", "b/train", "b/test"], "Arrange it as class/image"),
        (["train/a", "train/b", "val/A"], "of class 'A', which training lacks"),
        (["a", "b", "."], r"0\.png is in none"),
        (["val/a", "val/b", "test/a"], "five images or more to train on"),
    ],
)
def test_a_layout_that_cannot_train_is_named(tmp_path, folders, message):
    fill(tmp_path, *folders)
    with pytest.raises(ValueError, match=message):
        load_for_training(tmp_path)


def test_links_are_followed_and_empty_classes_named(tmp_path, capsys):
    root = tmp_path / "root"
    fill(tmp_path, "elsewhere", "root/dog", "root/@eaDir", "root/dog/@eaDir", "root/$RECYCLE.BIN")
    (root / "ant").symlink_to(tmp_path / "elsewhere")
    (root / "dog/up").symlink_to(tmp_path)
    (root / "bee").mkdir()
    assert labels_by_folder(load_folder(root)) == {"ant": 0, "dog": 2}
    assert capsys.readouterr().err.splitlines() == [
        f"skipping {root}/dog/up: it links to a folder that holds it",
        f"{root}/bee holds no images; its label stays unused",
    ]
    (root / "cat").symlink_to(tmp_path / "unmounted")
    with pytest.raises(ValueError, match=r"cat is a link to .*unmounted, which does not exist"):
        load_folder(root)
