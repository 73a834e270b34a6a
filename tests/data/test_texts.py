"""Corpora, pairs, the token cache, and batches sized in tokens."""

import json
import os
import tracemalloc

import numpy as np
import pytest

from nlm_jax import NlmError
from nlm_jax.config.run import DataConfig
from nlm_jax.data.batching.order import TokenOrder
from nlm_jax.data.batching.token_cache import cached_tokens
from nlm_jax.data.formats import text
from nlm_jax.data.layouts.corpus import read_corpus
from nlm_jax.data.layouts.pairs import read_pairs
from nlm_jax.data.reading import Columns
from tests import helpers

PAIRS = [("Good day.", "Buenos días."), ("Thank you, Ann.", "Gracias, Ann."), ("Go!", "¡Ve!")]


def written(path, contents, encoding="utf-8"):
    path.write_bytes(contents.encode(encoding))
    return str(path)


def joined(corpus, span=None):
    return "".join(passage.text for passage in corpus.passages(span))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_stream_reads_the_same_wherever_its_blocks_end(encoding, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK", 7)
    story = "plain at first, then café\n\n  señor\tend \n" * 400
    path = written(tmp_path / "a.txt", story.replace("\n", "\r\n"), encoding)
    corpus = read_corpus(path, DataConfig(encoding=encoding))
    assert (joined(corpus), corpus.rows) == (story, 1)
    cut = int(0.9 * len(story))
    assert [joined(corpus, span) for span in corpus.split(0.1)] == [story[:cut], story[cut:]]


def test_reading_a_corpus_takes_far_less_memory_than_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK", 2**16)
    path = written(tmp_path / "one-line.txt", "word " * 4_000_000)
    tracemalloc.start()
    assert read_corpus(path, DataConfig()).characters == 20_000_000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2_000_000


def test_records_are_documents_and_go_whole_to_one_side(tmp_path):
    texts = [f"document number {n}" for n in range(450)]
    lines = [json.dumps({"id": n, "text": text}) for n, text in enumerate(texts)]
    corpus = read_corpus(written(tmp_path / "a.jsonl", "\n".join(lines)), DataConfig())
    train, held_out = ([p.text for p in corpus.passages(span)] for span in corpus.split(0.1))
    assert (train + held_out, len(held_out)) == (texts, 45)

    lines[300] = '{"text": broken'
    with pytest.raises(NlmError, match="line 301"):
        read_corpus(written(tmp_path / "a.jsonl", "\n".join(lines)), DataConfig())
    assert read_corpus(str(tmp_path / "a.jsonl"), DataConfig(skip_bad_rows=True)).rows == 449


@pytest.mark.parametrize(
    ("name", "contents"), [("a.txt", ""), ("a.txt", " \n\n"), ("a.jsonl", "\n")]
)
def test_an_empty_corpus_is_refused(name, contents, tmp_path):
    result = helpers.nlm(
        "train", "lm", "--data", written(tmp_path / name, contents), "--out", tmp_path / "run"
    )
    assert (result.exit_code, "is empty" in result.stderr) == (2, True)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "contents", "config"),
    [
        ("bare.tsv", "".join(f"{a}\t{b}\n" for a, b in PAIRS), {}),
        ("languages.csv", "English,Spanish\n" + "".join(f'"{a}","{b}"\n' for a, b in PAIRS), {}),
        ("named.tsv", "id\ttarget\tsource\n" + "".join(f"7\t{b}\t{a}\n" for a, b in PAIRS), {}),
        ("titled.tsv", "My phrases\nen\tes\n" + "".join(f"{a}\t{b}\n" for a, b in PAIRS), {}),
        ("stated.tsv", "".join(f"x\t{b}\t{a}\n" for a, b in PAIRS), {"text": ("3", "2")}),
        ("half.tsv", "es\ten\n" + "".join(f"{b}\t{a}\n" for a, b in PAIRS), {"text": ("en",)}),
        ("nested.jsonl", "\n".join(json.dumps({"t": {"en": a, "es": b}}) for a, b in PAIRS), {}),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_a_table_gives_sources_and_targets(name, contents, config, tmp_path):
    assert (
        list(read_pairs(written(tmp_path / name, contents), DataConfig(**config)).read()) == PAIRS
    )


def test_the_training_files_names_set_the_direction(tmp_path):
    path = written(tmp_path / "a.tsv", "es\ten\n" + "".join(f"{b}\t{a}\n" for a, b in PAIRS))
    assert list(read_pairs(path, DataConfig(), Columns(("en",), "es")).read()) == PAIRS


def test_blank_lines_keep_parallel_files_aligned(tmp_path):
    files = (
        written(tmp_path / "a.en", 'one\n\n"two\t\u2028too\n\nfour\n\n\n'),
        written(tmp_path / "a.es", "uno\n\ndos\ntres\ncuatro"),
    )
    with pytest.raises(NlmError, match=r"a\.en, line 4: the text is empty"):
        read_pairs(files, DataConfig())
    pairs = read_pairs(files, DataConfig(skip_bad_rows=True))
    assert list(pairs.read()) == [("one", "uno"), ('"two\t\u2028too', "dos"), ("four", "cuatro")]


def test_parallel_files_of_unequal_length_are_refused(tmp_path):
    files = (
        written(tmp_path / "a.en", "one\ntwo\nthree\n"),
        written(tmp_path / "a.es", "uno\ndos\n"),
    )
    result = helpers.nlm("data", "translate", *files, "--skip-bad-rows")
    assert result.exit_code == 2
    assert "has 3 lines, but" in result.stderr and "has 2." in result.stderr


def test_every_target_of_a_source_is_on_one_side_of_the_split(tmp_path):
    rows = "".join(f"source {n % 100}\ttarget {n}\n" for n in range(300))
    held_out = read_pairs(written(tmp_path / "a.tsv", rows), DataConfig()).held_out(0.1)
    assert held_out.sum() == 30
    assert (held_out.reshape(3, 100) == held_out[:100]).all()


def test_text_is_tokenised_once_and_again_if_the_cache_is_damaged():
    runs, key = [([1, 2], True), ([70_000], False), ([4], True)], ["a key of this test"]
    cached_tokens(key, runs, 80_000)
    tokens = cached_tokens(key, None, 80_000)
    assert (tokens.ids.tolist(), tokens.lengths.tolist()) == ([1, 2, 70_000, 4], [3, 1])
    assert isinstance(tokens.ids.base, np.memmap)
    tokens.path.write_bytes(b"cut")
    assert cached_tokens(key, runs, 80_000).ids.tolist() == [1, 2, 70_000, 4]


@pytest.mark.parametrize("budget", [1, 200, 10**6])
def test_batches_sized_in_tokens_cover_each_epoch_and_depend_on_the_step_alone(budget):
    lengths = np.random.default_rng(0).integers(1, 40, 500)
    order = TokenOrder(lengths, budget, seed=3)
    steps = range(order.steps_per_epoch, 2 * order.steps_per_epoch)
    batches = [order.batch(step) for step in steps]
    assert sorted(np.concatenate(batches)) == list(range(500))
    assert all(len(batch) for batch in batches)
    assert all(abs(lengths[b].sum() - min(max(budget, 39), lengths.sum())) < 45 for b in batches)
    assert order.batch(0).tolist() != batches[0].tolist()
    assert TokenOrder(lengths, budget, seed=3).batch(steps[-1]).tolist() == batches[-1].tolist()


def test_a_pipe_is_read_as_a_table_and_refused_as_a_corpus():
    reading, writing = os.pipe()
    os.write(writing, "".join(f"{a}\t{b}\n" for a, b in PAIRS).encode())
    os.close(writing)
    with pytest.raises(NlmError, match="is a pipe"):
        read_corpus(f"/dev/fd/{reading}", DataConfig())
    assert list(read_pairs(f"/dev/fd/{reading}", DataConfig(encoding="utf-8")).read()) == PAIRS
    os.close(reading)


def test_one_side_of_a_parallel_corpus_is_not_split_at_its_commas(tmp_path):
    with pytest.raises(NlmError, match="has one column"):
        read_pairs(written(tmp_path / "train.de", "Ein Mann, der läuft.\nJa, gut.\n"), DataConfig())


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "Say a few kind words", "answer": "No"}, "prompt and completion"),
        ({"conversations": [{"from": "human", "value": "Hello there"}]}, "which are for lm"),
    ],
)
def test_a_record_is_not_trained_on_in_part_or_as_json(record, message, tmp_path):
    with pytest.raises(NlmError, match=message):
        read_corpus(written(tmp_path / "a.jsonl", json.dumps(record)), DataConfig())


def test_a_document_keeps_its_indentation(tmp_path):
    code = "    def f():\n        pass\n"
    path = written(tmp_path / "a.jsonl", json.dumps({"text": code}))
    assert joined(read_corpus(path, DataConfig())) == code
