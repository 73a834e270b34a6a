"""What a language model trains on: mixtures, token ids, and files that are not read twice."""

import json
import os

import numpy as np
import pytest

import nlm_jax
from nlm_jax import NlmError
from nlm_jax.config.run import DataConfig
from nlm_jax.data.batching import token_cache
from nlm_jax.data.layouts import corpus
from nlm_jax.data.layouts.corpus import read_any_corpus
from nlm_jax.tasks.batches import PackedBatches
from tests import helpers

LM = helpers.SMALL | {
    "data.max_length": 16,
    "train.batch_size": 8,
    "train.steps": 6,
    "train.eval_every": 100,
    "optim.schedule": "constant",
    "optim.warmup": 0,
    "decode.max_new_tokens": 2,
}
CHARACTERS = {"tokenizer.name": "character"}


def train(data, out, settings=None, task="lm", **options):
    return nlm_jax.train(task, data=data, out=out, settings=LM | (settings or {}), **options)


def losses(run):
    return [line["loss"] for line in helpers.logged(run) if "loss" in line]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture
def sources(tmp_path):
    """A stream of words, and short documents of digits."""
    (tmp_path / "words.txt").write_text(helpers.story(60))
    numbers = ({"text": str(7**power)} for power in range(2, 40))
    return [tmp_path / "words.txt", write_records(tmp_path / "digits.jsonl", numbers)]


def test_a_mixtures_tokens_have_its_weights_on_any_mesh_and_after_a_resume(
    sources, tmp_path, monkeypatch
):
    targets, batch = [], PackedBatches.__call__

    def recording(batches, step):
        found = batch(batches, step)
        targets.append(np.sort(found["targets"][found["inputs"]["segments"] > 0]))
        return found

    monkeypatch.setattr(PackedBatches, "__call__", recording)
    settings = CHARACTERS | {"data.weights": [1, 3], "train.steps": 40}
    model = train(sources, tmp_path / "whole", settings)
    whole, targets[:] = np.concatenate(targets), []
    train(sources, tmp_path / "parts", settings | {"train.steps": 15})
    train(sources, tmp_path / "parts", settings | {"mesh.data": 2, "mesh.fsdp": 2})
    assert np.concatenate(targets).tolist() == whole.tolist()

    of_digits = sum(t.isdigit() or t == "</s>" for t in model.tokenizer.tokens(whole))
    results = model.results
    assert of_digits / len(whole) == pytest.approx(0.75, abs=0.005)
    assert (results["tokens/digits"], results["tokens/words"]) == (
        of_digits,
        len(whole) - of_digits,
    )
    assert results["loss"] == pytest.approx(
        results["loss/words"] / 4 + results["loss/digits"] * 3 / 4
    )
    text = sources[0].read_text()
    (tmp_path / "end.txt").write_text(text[int(0.9 * len(text)) :])
    assert model.evaluate(tmp_path / "end.txt")["loss"] == pytest.approx(results["loss/words"])

    settings = {"train.branch": f"{tmp_path}/whole@40", "train.steps": 44}
    settings["data.weights"] = "{words = 1, digits = 0}"
    later = nlm_jax.train("lm", out=tmp_path / "branch", settings=settings).results
    assert later["tokens/digits"] == of_digits and later["tokens/words"] > results["tokens/words"]


def test_an_encoder_is_pre_trained_on_a_mixture(sources, tmp_path):
    sources[1] = tmp_path / "more.txt"
    sources[1].write_text(helpers.story(300, seed=1).upper())
    settings = {"data.weights": "[4, 1]", "data.eval_share": 0.3, "train.steps": 20}
    results = train(sources, tmp_path / "run", settings, "mlm", model="bert-tiny").results
    assert results["tokens/words"] / results["tokens/more"] == pytest.approx(4, rel=0.05)
    assert results["loss"] == pytest.approx(
        0.8 * results["loss/words"] + 0.2 * results["loss/more"]
    )


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1], "for 2 source"),
        ([0, 0], "above 0"),
        ({"word": 1, "digits": 1}, "are words, digits"),
        ("1,2", r"as in \[0.7"),
    ],
)
def test_weights_that_do_not_fit_the_sources_are_refused(sources, tmp_path, weights, message):
    with pytest.raises(NlmError, match=message):
        train(sources, tmp_path / "run", CHARACTERS | {"data.weights": weights})


def test_token_ids_train_as_their_text_does(sources, tmp_path):
    whole = {"data.eval_share": 0}
    model = train(sources[0], tmp_path / "text", CHARACTERS | whole)
    ids = np.array(model.tokenizer.encode(sources[0].read_text()))
    np.save(tmp_path / "ids.npy", ids)
    ids.astype(np.uint16).tofile(tmp_path / "ids.bin")
    padded = {"input_ids": [0, *ids.tolist()], "attention_mask": [0.0] + [1.0] * len(ids)}
    write_records(tmp_path / "ids.jsonl", [padded])
    for name in ("ids.npy", "ids.bin", "ids.jsonl"):
        settings = whole | {"tokenizer.name": tmp_path / "text/tokenizer"}
        train(tmp_path / name, tmp_path / f"{name}-run", settings)
        assert losses(tmp_path / f"{name}-run") == losses(tmp_path / "text")
        assert model.evaluate(tmp_path / name) == model.evaluate(sources[0])

    labelled = {"input_ids": ids[:9].tolist(), "labels": [-100] * 4 + ids[4:9].tolist()}
    found, text = model.evaluate([labelled]), sources[0].read_text()
    assert -found["loss"] * 5 == pytest.approx(model.score(text[:4], text[4:9]), abs=1e-4)
    np.save(tmp_path / "other.npy", ids + 500)
    with pytest.raises(NlmError, match="has the id 5"):
        model.evaluate(tmp_path / "other.npy")


def test_ids_without_a_tokenizer_are_read_and_written_as_numbers(tmp_path):
    np.save(tmp_path / "rows.npy", (np.arange(60)[:, None] + np.arange(9)) % 10)
    model = train(tmp_path / "rows.npy", tmp_path / "run", {"train.steps": 60})
    assert model("7 8", settings={"decode.max_new_tokens": 3})["text"].split() == ["9", "0", "1"]
    with pytest.raises(NlmError, match=r"Set tokenizer\.name"):
        train(tmp_path / "rows.npy", tmp_path / "other", CHARACTERS)


@pytest.mark.parametrize(
    ("dtype", "most", "header"),
    [
        ("<u2", 9, 0),
        ("<u2", 50257, 0),
        ("<u4", 65, 0),
        ("<u4", 262144, 0),
        ("<i8", 128256, 0),
        ("<u2", 65, 20240520),
    ],
)
def test_a_raw_file_is_read_at_the_width_that_it_was_written_in(tmp_path, dtype, most, header):
    ids = np.random.default_rng(0).integers(most, size=1001)
    head = np.array([header, 1, len(ids), *[0] * 253], "<i4").tobytes() if header else b""
    (path := tmp_path / "ids.bin").write_bytes(head + ids.astype(dtype).tobytes())
    read = read_any_corpus(str(path), DataConfig())
    parts = [file.ids for span in read.split(0.25) for file in read.within(span)]
    assert [len(part) for part in parts] == [750, 251]
    assert np.concatenate(parts).tolist() == ids.tolist()


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.ones(4), "float64"),
        (np.array([1, -100]), "-100"),
        (np.array([[1], None], object), "not a whole NumPy"),
        (np.ones((2, 2, 2), int), "shape"),
    ],
)
def test_an_array_that_is_not_of_ids_is_refused(tmp_path, array, message):
    np.save(tmp_path / "ids.npy", array)
    assert message in helpers.nlm("data", "lm", tmp_path / "ids.npy").stderr


def test_a_resume_reads_the_corpus_only_if_it_has_changed(sources, tmp_path, monkeypatch):
    train(sources, tmp_path / "run", CHARACTERS)
    with monkeypatch.context() as patch:
        patch.setattr(corpus.TextFile, "__init__", lambda *_: pytest.fail("The text is read."))
        patch.setattr(token_cache.TokenFile, "blocks", lambda _: pytest.fail("All ids are read."))
        train(sources, tmp_path / "run", CHARACTERS | {"train.steps": 8})
    before = sources[0].stat()
    sources[0].write_text(sources[0].read_text().replace("film", "flim"))
    os.utime(sources[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(NlmError, match="has changed"):
        train(sources, tmp_path / "run", CHARACTERS | {"train.steps": 8})
