"""Bits per byte, few-shot scoring, and the back end for lm-evaluation-harness."""

import json
import math

import numpy as np
import pytest

import nlm_jax
from nlm_jax import NlmError
from nlm_jax.tokenizers import train_tokenizer
from tests import helpers

TEXT = helpers.story(150).replace("film", "café, 大型").replace("book", "Book 🙂")
SETTINGS = helpers.SMALL | {"train.steps": 4, "train.batch_size": 4, "data.max_length": 128}
QUESTIONS = [(f"the {noun} was", "dull", "great", n % 2) for n, noun in enumerate(helpers.FILLER)]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")
    for kind in "byte-bpe", "wordpiece":
        settings = SETTINGS | {"tokenizer.name": kind, "tokenizer.vocab_size": 300}
        data = folder / "text.txt"
        nlm_jax.train("lm", data=data, eval_data=data, out=folder / kind, settings=settings)
    return folder


@pytest.mark.parametrize("kind", ["byte-bpe", "sentencepiece-bpe", "unigram", "character"])
def test_the_tokens_bytes_add_up_to_the_texts(kind):
    text = " ".join(TEXT.split())
    tokenizer = train_tokenizer(kind, [text], 262 if kind == "byte-bpe" else 300)
    ids = tokenizer.encode_bare([text])[0]
    assert tokenizer.byte_lengths[ids[1:]].sum() == len(text.encode()) - len(
        tokenizer.decode(ids[:1])
    )


@pytest.mark.parametrize("kind", ["byte-bpe", "wordpiece"])
def test_bits_per_byte_are_all_the_bits_over_the_files_bytes(kind, runs):
    model = nlm_jax.load(runs / kind)
    ids = model.tokenizer.encode(TEXT)
    size = len(TEXT.encode()) - len(model.tokenizer.decode(ids[:1]))
    results = json.loads((runs / kind / "results.json").read_text())
    expected = results["loss"] * (len(ids) - 1) / math.log(2) / size
    assert results["bits_per_byte"] == pytest.approx(expected, rel=5e-4)
    assert model.evaluate(runs / "text.txt")["bits_per_byte"] == pytest.approx(expected, rel=5e-4)
    assert "eval_bits_per_byte" in helpers.logged(runs / kind)[-1]


def test_several_files_are_scored_as_their_bits_over_their_bytes(runs, tmp_path):
    other = tmp_path / "other.txt"
    other.write_text("大 " * 200, encoding="utf-8")
    files = [runs / "text.txt", other]
    settings = SETTINGS | {"tokenizer.vocab_size": 300}
    model = nlm_jax.train(
        "lm", data=files[0], eval_data=files, out=tmp_path / "a", settings=settings
    )
    each = [model.evaluate(file)["bits_per_byte"] for file in files]
    expected = np.average(each, weights=[file.stat().st_size for file in files])
    assert model.results["bits_per_byte"] == pytest.approx(expected, rel=2e-3)


def test_compare_goes_by_bits_per_byte_where_the_tokenizers_differ(runs, tmp_path):
    page = tmp_path / "a.html"
    result = helpers.nlm("compare", runs / "byte-bpe", runs / "wordpiece", "--out", page)
    assert "Go by bits_per_byte" in result.stderr and "bits_per_byte" in result.stdout
    assert result.stdout.index("bits_per_byte") < result.stdout.index("loss")
    assert page.read_text().index("Evaluation bits_per_byte") < page.read_text().index(
        "Evaluation loss"
    )


def test_shots_are_other_solved_questions_before_the_one_that_is_asked(runs, tmp_path):
    model = nlm_jax.load(runs / "byte-bpe")
    header = ("question", "choice1", "choice2", "label")
    rows = [(question, *choices, choices[label]) for question, *choices, label in QUESTIONS[:2]]
    data = helpers.write_csv(tmp_path / "a.csv", [header, *rows, rows[0]])
    found = model.evaluate(data, settings={"eval.shots": 1})
    losses = []
    for asked, shown in (0, 1), (1, 0), (0, 1):  # A copy of a question is never its shot.
        prompt = f"{rows[shown][0]} {rows[shown][3]}\n\n{rows[asked][0]}"
        scores = model.score(prompt, [" dull", " great"])
        losses.append(np.logaddexp(*scores) - scores[QUESTIONS[asked][3]])
    assert found["loss"] == pytest.approx(np.mean(losses), abs=1e-5)
    assert abs(found["loss"] - model.evaluate(data)["loss"]) > 1e-4
    with pytest.raises(NlmError, match="has only 1 question"):
        model.evaluate(data, settings={"eval.shots": 2})
    with pytest.raises(NlmError, match="questions with choices"):
        model.evaluate(runs / "text.txt", settings={"eval.shots": 2})


@pytest.mark.harness
@pytest.mark.peer
@pytest.mark.hub
def test_the_harness_gives_the_scores_of_its_transformers_back_end(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    import datasets
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    from nlm_jax.harness import HarnessModel

    documents = [
        {"text": "The United States of", "choices": ["America", "the dull plot"], "label": 0},
        {"text": "Once upon a", "choices": ["time", "café"], "label": 1},
        {"text": helpers.story(9) + "She read the", "choices": ["sky", "book"], "label": 1},
    ]
    common = {
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(documents)},
        "test_split": "test",
        "doc_to_text": "text",
    }
    answer = {"doc_to_target": "{{choices[label]}}"}
    generation = {"until": [".", "\n"], "max_gen_toks": 6}
    kinds = {
        "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": "label", "num_fewshot": 1},
        "loglikelihood": {"doc_to_target": " {{choices[label]}}"},
        "loglikelihood_rolling": {"doc_to_target": "text"},
        "generate_until": answer | {"generation_kwargs": generation},
    }
    name = "distilbert/distilgpt2"
    theirs, ours = (
        lm_eval.simple_evaluate(
            model,
            tasks=[common | {"task": k, "output_type": k} | more for k, more in kinds.items()],
            task_manager=TaskManager(include_defaults=False),
            bootstrap_iters=0,
        )
        for model in (
            HFLM(name, device="cpu", max_length=32),
            HarnessModel(name, max_length=32),
        )
    )
    for kind in kinds:
        scores = [
            {
                name: score
                for name, score in side["results"][kind].items()
                if isinstance(score, float)
            }
            for side in (ours, theirs)
        ]
        assert scores[0] and scores[0] == pytest.approx(scores[1], rel=1e-4)
        found, expected = ([s["resps"] for s in side["samples"][kind]] for side in (ours, theirs))
        if kind == "generate_until":
            assert found == expected and all(text for ((text,),) in found[:2])
        else:
            np.testing.assert_allclose(np.array(found, float), np.array(expected, float), atol=1e-3)
    assert {sample["resps"][0][0][1] for sample in ours["samples"]["loglikelihood"]} == {
        True,
        False,
    }
    assert "multiple_choice" in lm_eval.utils.make_table(ours)
