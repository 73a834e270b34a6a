"""What holds for any input, tried on seeded random ones."""

import csv
import random

import numpy as np
import openpyxl
import pytest
from numpy.testing import assert_allclose

from nlm_jax.config.run import DataConfig
from nlm_jax.data.batching.batches import inference_batches
from nlm_jax.data.batching.packing import EMPTY, lay_out
from nlm_jax.data.layouts.inputs import Input, Inputs
from nlm_jax.data.reading import Columns, Row, Table
from nlm_jax.outputs.predictions import write_predictions
from nlm_jax.tasks import task_named
from nlm_jax.tokenizers import train_tokenizer
from tests import helpers

PIECES = [
    *"ab ,;|\t\n\"'\\=+-@#é€🙂語\u2028\x0b\x01",
    "NA",
    "007",
    "1.0",
    '""',
    "<s>",
    "</s>",
    "  ",
]


def random_text(draws):
    return "".join(draws.choices(PIECES, k=draws.randint(0, 12)))


@pytest.mark.parametrize("kind", ["unigram", "sentencepiece-bpe", "byte-bpe"])
def test_a_tokenizer_with_bytes_gives_any_text_back(kind):
    tokenizer, draws = train_tokenizer(kind, [helpers.story(100)], 300), random.Random(0)
    for _ in range(500):
        text = random_text(draws) + chr(draws.randrange(1, 0xD800)) + random_text(draws)
        assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("kind", ["word", "character", "bpe", "wordpiece"])
def test_any_other_gives_back_new_texts_of_known_words(kind):
    tokenizer = train_tokenizer(kind, [helpers.story(100)], 100)
    for text, _ in helpers.reviews(200, seed=1):
        assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("shape", ["gpt2", "llama", "window"])
def test_a_texts_logits_depend_neither_on_its_packing_nor_on_its_future(shape):
    model, draws = helpers.random_model(shape), np.random.default_rng(0)
    lengths = draws.integers(1, 25, 40)
    starts, tokens = lengths.cumsum() - lengths, draws.integers(0, 12, lengths.sum())
    alone = helpers.run(model, *lay_out(tokens, starts, lengths, np.arange(40)[:, None], 24))

    kept, changed = draws.integers(1, lengths + 1), tokens.copy()
    for start, length, own in zip(starts, lengths, kept, strict=True):
        changed[start + own : start + length] = draws.integers(0, 12, length - own)
    seen = []
    for placement, length in inference_batches(lengths):
        ids, segments = lay_out(changed, starts, lengths, placement, length)
        packed = np.asarray(helpers.run(model, ids, segments))
        for row, slot in np.argwhere(placement != EMPTY):
            seen.append(text := placement[row, slot])
            logits = packed[row, segments[row] == slot + 1]
            assert_allclose(logits[: kept[text]], np.asarray(alone)[text, : kept[text]], atol=1e-5)
    assert sorted(seen) == list(range(40))


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx"])
@pytest.mark.parametrize("seed", range(10))
def test_a_written_table_reads_back_and_holds_no_formula(suffix, seed, tmp_path):
    draws, path = random.Random(seed), tmp_path / f"out{suffix}"
    rows = [(random_text(draws), random_text(draws)) for _ in range(30)]
    table = Table("", ("text", "note"), [])
    results = [(Input((), table, Row(1, row)), {"label": "yes"}) for row in rows]
    write_predictions(path, results, len(rows))

    (read,) = Inputs(
        task_named("classify").input_layout, str(path), DataConfig(), Columns()
    ).parts()
    assert [one.row.cells for one in read] == [(*map(str.strip, row), "yes") for row in rows]
    if suffix == ".xlsx":
        cells = openpyxl.load_workbook(path).active.iter_rows()
        assert "f" not in {cell.data_type for row in cells for cell in row}
    else:
        with path.open(encoding="utf-8-sig", newline="") as file:
            stored = list(csv.reader(file, delimiter=",\t"[suffix == ".tsv"]))
        risky = {cell for row in stored for cell in row if cell.lstrip()[:1] in tuple("=+-@")}
        assert (len(stored), risky - {"-007", "-1.0"}) == (31, set())
