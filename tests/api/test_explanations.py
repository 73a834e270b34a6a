"""Explanations, abstaining, the audit of labels, and the model card."""

import csv
import json
import re
import shlex

import jax
import numpy as np
import pytest

import nlm_jax
from nlm_jax import NlmError
from nlm_jax.evaluation.calibration import Decisions, abstention_advice
from nlm_jax.inference.explanation import _words
from tests import helpers

ONE_DEVICE = {"mesh.data": 1}


def logits(model, *texts):
    return helpers.run(model.module, *model.tokenizer.batch(*([text] for text in texts)).values())[
        0
    ]


@pytest.mark.parametrize("mesh", [ONE_DEVICE, {"mesh.fsdp": 2}])
def test_the_deciding_word_scores_highest_and_the_scores_add_up_to_the_logits_change(trained, mesh):
    model = nlm_jax.load(trained, settings=mesh)
    for text, label in helpers.reviews(6, seed=3):
        found = model.explain(text)
        assert [text[w["start"] : w["end"]] for w in found["words"]] == text.split()
        best = max(found["words"], key=lambda word: word["score"])
        assert (found["label"], best["text"] in helpers.GOOD + helpers.BAD) == (label, True)
        masked, place = " ".join(["[MASK]"] * len(text.split())), model.labels.index(label)
        if mesh == ONE_DEVICE:
            change = float((logits(model, text) - logits(model, masked))[place])
            assert sum(word["score"] for word in found["words"]) == pytest.approx(change, rel=0.02)
    assert model.explain("a great film", label="negative")["words"][1]["score"] < 0


def test_each_score_is_the_riemann_sum_of_its_gradient(trained):
    model, text = nlm_jax.load(trained, settings=ONE_DEVICE), "a dull but lovely plot"
    ids, blank = (model.tokenizer.batch([t])["ids"] for t in (text, "[MASK] " * 5))
    encoder, found = model.encoder, model.explain(text, label="positive")
    start, end = (encoder.embeddings(some, np.arange(7)[None]) for some in (blank, ids))

    def logit(x):
        return nlm_jax.edit(model.module, "residual_in", x, layer=0)(ids)[0, 1]

    line = start + (np.arange(0.5, 400) / 400)[:, None, None, None] * (end - start)
    expected = (jax.jit(jax.vmap(jax.grad(logit)))(line).mean(0) * (end - start)).sum(-1)[0, 1:-1]
    scores = [word["score"] for word in found["words"]]
    np.testing.assert_allclose(scores, expected, atol=0.03 * float(np.abs(expected).max()))


def test_a_long_text_is_explained_over_all_its_windows_and_a_pair_on_both_sides(trained, tiny_bert):
    model, text = nlm_jax.load(trained, settings=ONE_DEVICE), "the film was " * 6 + "awful"
    found = model.explain(text, settings={"data.windows": True, "data.max_length": 8})
    assert (
        len(found["words"]) == 19
        and len(model.explain(text, settings={"data.max_length": 8})["words"]) == 6
    )
    settings = {"data.windows": True, "data.max_length": 8}
    no, yes = (model.explain(text, label=label, settings=settings) for label in model.labels)
    odds = np.log(found["scores"]["positive"] / found["scores"]["negative"])
    assert yes["logit"] - no["logit"] == pytest.approx(odds, abs=1e-3)
    pair = nlm_jax.load(tiny_bert, head="regress", settings=ONE_DEVICE).explain(
        "a film", "the books."
    )
    assert [[w["text"] for w in pair[side]] for side in ("words", "pair_words")] == [
        ["a", "film"],
        ["the", "books", "."],
    ]
    assert pair["logit"] == pytest.approx(pair["value"], abs=1e-5)


def test_tokens_are_joined_into_words_as_they_are_written():
    text = "Didn't cafe\u0301s  大型 🙂"
    spans = [
        (0, 4),
        (4, 5),
        (5, 6),
        (6, 11),
        (12, 13),
        (13, 14),
        (14, 16),
        (16, 17),
        (18, 19),
        (18, 19),
    ]
    words = _words(text, [(span, 1.0) for span in spans])
    expected = [("Didn't", 3), ("cafe\u0301s", 2), ("大", 2), ("型", 1), ("🙂", 2)]
    assert [(word["text"], word["score"]) for word in words] == expected


def test_an_explained_text_stays_text_in_a_notebook_and_a_terminal(trained):
    text = "a great film, very great <script \x1b[2J"
    page = nlm_jax.load(trained).explain(text)._repr_html_()
    assert "<script" not in page and re.search(r'rgba\([^)]*\)">great<', page)
    colour = {"FORCE_COLOR": "1", "TERM": "xterm-256color", "NO_COLOR": None}
    shown = helpers.nlm("predict", trained, text, "--explain", env=colour).stdout
    assert "\x1b[2J" not in shown and re.search(r"\x1b\[30;48;[\d;]+mgreat", shown)
    (found,) = helpers.json_lines(
        helpers.nlm("predict", trained, text, "--explain", "--json").stdout
    )
    assert {"label", "scores", "words"} <= found.keys()


def test_predict_abstains_under_a_confidence_and_eval_counts_the_same_rows(trained, tmp_path):
    texts = [f"{good} {bad}" for good in helpers.GOOD for bad in [*helpers.BAD, "film", "book"]]
    model = nlm_jax.load(trained, settings=ONE_DEVICE)
    usual = model(texts)
    least = float(np.median([max(p["scores"].values()) for p in usual])) - 1e-6
    found = model(texts, settings={"decode.min_confidence": least})
    expected = [p["label"] if max(p["scores"].values()) >= least else None for p in usual]
    assert [p["label"] for p in found] == expected and expected.count(None) == 7

    file = helpers.write_csv(
        tmp_path / "test.csv", [("text", "label"), *((t, "positive") for t in texts)]
    )
    scores = model.evaluate(file, settings={"decode.min_confidence": least})
    assert (scores["coverage"], scores["answered_accuracy"]) == (
        8 / 15,
        expected.count("positive") / 8,
    )
    assert (
        "none is answered"
        in helpers.nlm("eval", trained, "--data", file, "--min-confidence", 1).stderr
    )
    flags = "--input", file, "--min-confidence", least
    assert helpers.nlm("predict", trained, *flags).stdout.count("(unsure)") == 7
    helpers.nlm("predict", trained, *flags, "--output", tmp_path / "out.csv")
    rows = csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())
    assert [row["predicted_label"] or None for row in rows] == expected


def test_the_advised_confidence_is_the_lowest_that_halves_the_rate_of_mistakes():
    confidence = np.repeat([0.55, 0.75, 0.97], [20, 30, 50])
    right = np.r_[np.arange(20) < 10, np.arange(30) < 21, np.arange(50) < 49]
    found = abstention_advice(Decisions(confidence, right))
    assert [row["threshold"] for row in found["rows"]] == [0.6, 0.8]
    advised = [
        found["advised"][key] for key in ("threshold", "coverage", "answered_accuracy", "caught")
    ]
    assert advised == pytest.approx([0.8, 0.5, 0.98, 19 / 20])


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    """Six labels are flipped, and the last row is a copy of the second with the other label."""
    rows, other = helpers.reviews(300, seed=9), {"positive": "negative", "negative": "positive"}
    rows = [(f"={t}", other[y] if n % 50 == 7 else y) for n, (t, y) in enumerate(rows)]
    rows.append((rows[1][0].upper(), "negative"))
    return helpers.write_csv(
        tmp_path_factory.mktemp("noisy") / "noisy.csv", [("text", "label"), *rows]
    )


@pytest.mark.parametrize("fine_tunes", [False, True])
def test_an_audit_puts_the_flipped_rows_first(trained, tiny_bert, noisy, tmp_path, fine_tunes):
    # The trained encoder has learned other rows. Its vectors tell the classes apart.
    how = (
        ["--model", tiny_bert, "--fine-tune", "--set=train.steps=80", "--set=optim.lr=5e-3"]
        if fine_tunes
        else ["--model", trained]
    )
    command = "audit", "classify", "--data", noisy, "--set=mesh.data=1", *how
    found = helpers.json_lines(helpers.nlm(*command, "--json", "--out", tmp_path / "a.csv").stdout)
    assert sorted(row["line"] for row in found[:7]) == [*range(9, 300, 50), 302]
    assert all(row["suggested"] != row["label"] for row in found[:7])
    assert [row["score"] for row in found] == sorted((row["score"] for row in found), reverse=True)
    assert {row["line"]: row["copies"] for row in found if row["copies"]} == {302: [3], 3: [302]}
    table = list(csv.DictReader((tmp_path / "a.csv").read_text("utf-8-sig").splitlines()))
    assert [int(row["line"]) for row in table] == [row["line"] for row in found]
    assert all(row["text"].startswith("'=") for row in table)


def test_a_model_may_not_audit_the_rows_that_it_has_learned(trained, reviews):
    refused = helpers.nlm("audit", "classify", "--data", reviews, "--model", trained, "--json")
    assert refused.exit_code == 2 and "has learned 180 of these rows" in refused.stderr


@pytest.mark.report
def test_the_card_has_a_command_that_repeats_the_run_and_no_row_or_path(tiny_bert, noisy, tmp_path):
    data = tmp_path / "secret.csv"
    data.write_text(noisy.read_text().replace("positive", "<b>`good"))
    results = helpers.train(tiny_bert, data, tmp_path / "run", {"data.eval_share": 0.5}).results
    card = (tmp_path / "run/model/README.md").read_text()
    assert not re.search("secret|film|pytest|/tmp|tiny-bert", card) and "- `` <b>`good ``" in card
    low, high = results["intervals"]["macro_f1"]
    assert f"| `macro_f1` | {results['macro_f1']:.4g} | {low:.4g} to {high:.4g} |" in card
    places = {"MODEL": tiny_bert, "DATA": data}
    words = [places.get(word, word) for word in shlex.split(re.search("    nlm (.*)", card)[1])]
    again = helpers.nlm(*words, "--out", tmp_path / "again", "--json")
    assert json.loads(again.stdout)["loss"] == results["loss"]

    page = (tmp_path / "run/report.html").read_text()
    assert "Blue words" in page and "rgba(0, 114, 178, 0.55)" in page and "<b>`" not in page


def test_only_what_has_scores_abstains(tiny_bert):
    with pytest.raises(NlmError, match="can abstain"):
        nlm_jax.load(tiny_bert, head="regress")("a film", settings={"decode.min_confidence": 0.5})
