"""Each of BERT's tasks learns a toy problem, and gives what the interface promises."""

import csv
import json
import random

import pytest

import nlm_jax
from nlm_jax import NlmError
from tests import helpers
from tests.helpers import BAD, FILLER, GOOD

pytestmark = pytest.mark.slow
LONG = "the film  was " * 30 + "very Great, " + "and it " * 30  # five times the model's positions


def run_on(task, records, tiny_bert, folder, settings=None):
    (data := folder / "data.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    settings = {"train.eval_every": 1000} | (settings or {})
    model = helpers.train(tiny_bert, data, folder / "run", settings, task)
    scores = model.evaluate(data)
    assert scores["rows"] == len(records)
    return model, scores


def predicted(folder, *arguments):
    plain = helpers.nlm("predict", folder / "run", *arguments)
    assert plain.exit_code == 0, plain.stderr
    return helpers.json_lines(helpers.nlm("predict", folder / "run", *arguments, "--json").stdout)


def test_tag_finds_entities_by_character_anywhere_in_a_long_text(tiny_bert, tmp_path):
    def record(text):
        tokens = text.replace("great", "very great").split()
        kinds = dict.fromkeys(GOOD, "I-GOOD") | dict.fromkeys(BAD, "I-BAD") | {"very": "I-GOOD"}
        return {"tokens": tokens, "tags": [kinds.get(token, "O") for token in tokens]}

    texts = [text.replace("very", "the") for text, _ in helpers.reviews(300)]
    records = [record(f"{' '.join(FILLER[:5] * (n % 7))} {text} .") for n, text in enumerate(texts)]
    model, scores = run_on("tag", records, tiny_bert, tmp_path, {"train.steps": 300})
    assert scores["f1"] > 0.95
    assert model.labels == ("O", "B-BAD", "I-BAD", "B-GOOD", "I-GOOD")

    (tmp_path / "in.txt").write_text(f"  {LONG.replace(',', '.')}\nit was dull\n")
    found, short = (p["entities"] for p in predicted(tmp_path, "--input", tmp_path / "in.txt"))
    start = 2 + LONG.index("very")
    expected = {"text": "very Great", "label": "GOOD", "start": start, "end": start + 10}
    assert found == [expected | {"score": pytest.approx(1, abs=0.3)}]
    assert [entity["text"] for entity in short] == ["dull"]
    assert model("") == {"entities": []}


def test_answer_finds_its_span_in_any_window(tiny_bert, tmp_path):
    def record(number, text):
        (word,) = {*GOOD, *BAD} & {*text.split()}
        context = " ".join(random.Random(number).choices(FILLER, k=number % 50)) + f" {text}"
        return {"question": "the plot", "context": context, "answer": word}

    records = [record(n, text) for n, (text, _) in enumerate(helpers.reviews(200))]
    model, scores = run_on("answer", records, tiny_bert, tmp_path)
    assert scores["exact_match"] > 0.95 > 0.3 > model.results["baseline"]["f1"]
    (found,) = predicted(tmp_path, "the plot", "--pair", LONG)
    assert found["answer"] == LONG[found["start"] : found["end"]] == "Great"
    assert model("the plot", "")["answer"] == ""
    with pytest.raises(NlmError, match="Give that with --pair"):
        model("the plot")


def test_choose_compares_any_number_of_choices_over_devices(tiny_bert, tmp_path):
    def record(number, text):
        choices = random.Random(number).sample(BAD, 1 + number % 3)
        choices.insert(right := number % 2, GOOD[number % 3])
        return {
            "prompt": " ".join(w for w in text.split() if w in FILLER),
            "choices": choices,
            "label": right,
        }

    records = [record(n, text) for n, (text, _) in enumerate(helpers.reviews(200))]
    spread = {"mesh.data": 2, "train.accumulate": 2}
    model, scores = run_on("choose", records, tiny_bert, tmp_path, spread)
    assert scores["accuracy"] > 0.95
    (found,) = predicted(tmp_path, "it was", "--pair", "dull", "--pair", "poor", "--pair", "fine")
    assert (found["label"], found["choice"]) == ("2", "fine")
    assert sum(found["scores"].values()) == pytest.approx(1)
    both = model(["it was", "it is"], [["great", "dull"], ["awful", "poor", "fine"]])
    assert [len(one["scores"]) for one in both] == [2, 3]
    with pytest.raises(NlmError, match="Give --pair for each"):
        model("it was", "fine")


def test_a_text_may_have_several_labels_or_none(tmp_path):
    # At a width of 16, some seeds settle on just one of the two classes, in PyTorch too.
    wider = helpers.write_tiny_bert(tmp_path, width=48, layers=1)
    records = [
        {"text": text, "topics": "|".join({"film", "book"} & {*text.split()})}
        for text, _ in helpers.reviews(300)
    ]
    settings = {"data.label_separator": "|", "data.label": "topics"}
    model, scores = run_on("classify", records, wider, tmp_path, settings)
    assert scores["f1"] > 0.95 > model.results["baseline"]["f1"]
    texts = "the film was a book", "it was fine"
    found = predicted(tmp_path, *texts, "--output", tmp_path / "out.csv")
    assert [one["labels"] for one in found] == [["book", "film"], []]
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        assert next(csv.DictReader(file))["predicted_labels"] == '["book", "film"]'


@pytest.fixture(scope="module")
def pre_trained(tmp_path_factory):
    """Each document repeats one word, so context tells the masks and the next sentence."""
    folder, generator = tmp_path_factory.mktemp("mlm"), random.Random(0)
    words = generator.choices([*GOOD, *BAD, "film", "book"], k=200)
    (folder / "text.txt").write_text(
        "\n".join(f"{word} {word} {word} {word}\n" * 4 for word in words)
    )
    settings = helpers.SMALL | {"tokenizer.name": "word", "data.max_length": 19, "optim.lr": 4e-3}
    settings |= {"train.steps": 800, "train.eval_every": 800, "train.batch_size": 32}
    nlm_jax.train("mlm", data=folder / "text.txt", out=folder / "run", settings=settings)
    return folder


def test_pre_training_learns_both_objectives_and_fills_masks(pre_trained):
    model = nlm_jax.load(pre_trained / "run")
    assert model.results["loss"] < model.results["baseline"]["loss"] - 1
    assert model.results["next_sentence_accuracy"] > 0.8
    assert model.evaluate(pre_trained / "text.txt")["accuracy"] > 0.8
    text = "dull [MASK] dull " + "dull " * 40 + "book " * 40 + "[MASK] book book"
    (found,) = predicted(pre_trained, text)
    assert [fills[0]["token"] for fills in found["fills"]] == ["dull", "book"]
    assert [len(fills) for fills in found["fills"]] == [5, 5]


def test_a_text_with_no_mask_is_named(pre_trained, tmp_path):
    (tmp_path / "in.txt").write_text("a [MASK]\n\nno mask\n")
    result = helpers.nlm("predict", pre_trained / "run", "--input", tmp_path / "in.txt")
    assert (result.exit_code, "line 3: the text has no mask" in result.stderr) == (2, True)
    with pytest.raises(NlmError, match="Text 2, 'none', has no mask"):
        nlm_jax.load(pre_trained / "run")(["a [MASK]", "none"])


def test_a_pre_trained_model_goes_on_and_then_fine_tunes(pre_trained, reviews, tmp_path, capsys):
    more = {"train.steps": 2, "train.next_sentence": False, "optim.lr": 1e-6, "mesh.data": 4}
    text, start = pre_trained / "text.txt", pre_trained / "run"
    continued = helpers.train(start, text, tmp_path / "more", more, "mlm")
    assert continued.results["accuracy"] > 0.8
    assert "New, with random" not in capsys.readouterr().err
    assert helpers.train(tmp_path / "more", reviews, tmp_path / "tuned").results["accuracy"] > 0.9
    assert "The new head starts from a linear model" in capsys.readouterr().err
