"""The influence example and its measurement, on a tiny model."""

import influence
import planted_facts
import pytest
import torch
import torch.nn.functional as F
import transformers

TEXTS = ["1 + 2 = 3, 4 + 5 = 9", "the cat sat on the mat", "ZZZ Ünï", "x"]
QUERY = "that cat sat on a hat"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    folder, tokenizer = tmp_path_factory.mktemp("model"), transformers.ByT5Tokenizer()
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer), n_embd=16, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1
    )
    config.tie_word_embeddings = False
    for part in (tokenizer, transformers.GPT2LMHeadModel(config)):
        part.save_pretrained(folder)
    return folder


def test_projections_keep_the_cosines_of_the_blocks_plain_gradients(folder):
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder)
    matrices = [p for p in stock.transformer.h.parameters() if p.ndim == 2]
    model, tokenizer = influence.load_model(folder)

    def gradient(text):
        ids = torch.tensor([[1, *tokenizer.encode(text, add_special_tokens=False)[:12]]])
        grads = torch.autograd.grad(stock(ids, labels=ids).loss, matrices)
        return torch.cat([x.flatten() for x in grads])

    texts = [*TEXTS, QUERY]
    plain = F.normalize(torch.stack([gradient(text) for text in texts]))
    options = influence.argument_parser(None).parse_args(["--length=12", "--batch-size=3"])
    rows = influence.projected_gradients(model, tokenizer, texts, options)
    four_standard_errors = 4 / options.dim**0.5
    found = influence.cosines(rows, rows)
    torch.testing.assert_close(found, plain @ plain.T, rtol=0, atol=four_standard_errors)


@pytest.mark.parametrize("count", [1, 5, 30])  # Fewer texts than dimensions, and more.
def test_whitening_is_by_the_damped_second_moment_of_the_texts(count):
    torch.manual_seed(0)
    queries, texts = (torch.randn(n, 9, dtype=torch.float64) + 2 for n in (3, count))
    unit = F.normalize(texts)
    factor = torch.linalg.cholesky(torch.linalg.inv(unit.T @ unit + 0.1 * torch.eye(9)))
    expected = torch.cosine_similarity((queries @ factor)[:, None], texts @ factor, dim=2)
    torch.testing.assert_close(influence.whitened_cosines(queries, texts), expected)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n")])
def test_the_most_similar_line_of_a_file_comes_first(folder, tmp_path, capsys, encoding, newline):
    (path := tmp_path / "texts").write_bytes(newline.join(TEXTS[1:] + TEXTS[:1]).encode(encoding))
    influence.main([f"--model={folder}", f"--texts={path}", f"--query={QUERY}", "--top=1"])
    header, first = capsys.readouterr().out.splitlines()[-2:]
    assert header.endswith("of 4")
    assert first.endswith("  the cat sat on the mat")


@pytest.mark.parametrize(
    ("contents", "flag", "words"),
    [
        ("é".encode("utf-16-le"), "--top=1", "give its --encoding"),
        (b"\n", "--top=1", "texts holds no text"),
        (b"a", "--query= ", "--query holds no text"),
    ],
)
def test_unreadable_input_is_named(tmp_path, capsys, contents, flag, words):
    (path := tmp_path / "texts").write_bytes(contents)
    with pytest.raises(SystemExit):
        influence.main([f"--texts={path}", flag])
    assert words in capsys.readouterr().err


def test_a_tie_or_a_nan_does_not_rank_a_fact_first():
    scores = torch.tensor([[3, 1, 2, 0], [0, 0, 0, -1], [1, 2, torch.nan, 0]])
    assert planted_facts.ranks_of_facts(scores).tolist() == [1, 3, 4]


def test_every_score_finds_a_fact_from_itself_and_not_from_another(
    folder, tmp_path, monkeypatch, capsys
):
    pytest.importorskip("bm25s")
    cat, sums = "the cat sat on the mat", "11 + 22 = 33"
    (path := tmp_path / "facts").write_text(
        f"fact\tcopy\tswap\n{cat}\t{cat}\t{sums}\n{sums}\t{sums}\t{cat}"
    )
    monkeypatch.setattr(planted_facts, "FACTS", path)
    planted_facts.main([f"--model={folder}", "--paragraphs=3", "--dim=1024"])
    tables = capsys.readouterr().out.strip().split("\n\n")
    for table, kind, firsts in zip(tables, ("copy", "swap"), "20", strict=True):
        title, _, *rows = table.splitlines()
        assert title == f"2 facts among 5 texts, from a {kind}"
        assert [row.split()[-2] for row in rows] == [firsts] * 3


@pytest.mark.slow
def test_distilgpt2_finds_most_facts_without_their_names(capsys):
    pytest.importorskip("bm25s")
    planted_facts.main(["--paragraphs=20", "--batch-size=8"])
    *name, firsts, _ = capsys.readouterr().out.splitlines()[-1].split()
    assert name == ["whitened", "cosine"]
    assert int(firsts) > 10
