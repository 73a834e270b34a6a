"""`train embed`: its loss against sentence-transformers' and a loop, and the folder it saves."""

import json
import random

import jax
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose

import nlm_jax
from nlm_jax.api.train import configured, resolved
from nlm_jax.parameters import join_parameters, split_parameters
from nlm_jax.tasks.embed import contrastive_loss
from tests import helpers

TOPICS = [*helpers.GOOD, *helpers.BAD]


def pairs(count, seed=0):
    """Two texts match if they have the same two topic words among their filler."""
    generator = random.Random(seed)

    def text(topics):
        words = [*generator.choices(helpers.FILLER, k=generator.randint(1, 6)), *topics]
        return " ".join(generator.sample(words, len(words)))

    return [(text(t), text(t)) for t in (generator.sample(TOPICS, 2) for _ in range(count))]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("pairs") / "pairs.csv"
    return helpers.write_csv(path, [("anchor", "positive"), *pairs(300)])


@pytest.fixture(scope="module")
def run(tiny_bert, data):
    settings = {"train.steps": 120, "train.eval_every": 120, "data.prefix": "the "}
    helpers.train(tiny_bert, data, data.with_name("run"), settings, task="embed")
    return data.with_name("run")


def first_step(model, data, settings, devices=1):
    """The first batch's texts, its mean loss, and the gradients."""
    sources = {"model.name": model, "data.train": data}
    config = configured("embed", None, sources, helpers.QUICK | {"mesh.data": devices} | settings)
    plan = resolved(config)
    graph, parameters = split_parameters(plan.module())
    assert plan.accumulate == 1
    assert plan.task.micro_batches == settings.get("train.accumulate", 1)

    def loss(parameters):
        total, weight = plan.loss(join_parameters(graph, parameters), plan.batches(0), None)
        return total / weight

    rows, decode = plan.data.train, plan.data.spec.tokenizer.decode
    tokens = np.split(rows.encoded.ids, rows.encoded.lengths.cumsum())
    chosen = rows.texts[plan.data.order(plan.config).batch(0)]
    texts = [tuple(decode(tokens[text].tolist()) for text in pair) for pair in chosen]
    assert set(texts) <= set(pairs(300))
    return texts, *jax.jit(jax.value_and_grad(loss))(parameters)


def test_a_pair_that_shares_a_text_is_no_negative_and_an_empty_slot_is_nothing():
    first, second = np.random.default_rng(0).normal(size=(2, 5, 3))
    texts = np.array([[0, 1], [0, 2], [3, 2], [4, 5], [-1, -1]])
    expected = 0
    for row, rivals in enumerate([[2, 3], [3], [0, 3], [0, 1, 2]]):
        chosen = second[[row, *rivals]]
        cosines = chosen @ first[row] / np.linalg.norm(chosen, axis=1) / np.linalg.norm(first[row])
        expected += np.log(np.exp(20 * cosines).sum()) - 20 * cosines[0]
    assert_allclose(contrastive_loss(np.stack([first, second], 1), texts), (expected, 4), rtol=1e-5)


@pytest.mark.peer
@pytest.mark.parametrize(
    ("ours", "theirs"), [("mean", "mean"), ("first", "cls"), ("max", "max"), ("last", "lasttoken")]
)
def test_the_loss_is_sentence_transformers(ours, theirs, tiny_bert, data):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import losses, modules

    texts, loss, _ = first_step(tiny_bert, data, {"embed.pooling": ours})
    assert len({text for pair in texts for text in pair}) == 32
    steps = [modules.Transformer(str(tiny_bert)), modules.Pooling(16, theirs)]
    peer = SentenceTransformer(modules=steps, device="cpu").eval()
    sides = [peer.preprocess(list(side)) for side in zip(*texts, strict=True)]
    expected = losses.MultipleNegativesRankingLoss(peer)(sides, None).item()
    assert loss == pytest.approx(expected, abs=1e-4)


def test_negatives_are_of_the_whole_batch_however_it_is_divided(tiny_bert, data):
    _, loss, gradients = first_step(tiny_bert, data, {})
    _, divided, theirs = first_step(tiny_bert, data, {"train.accumulate": 2}, devices=2)
    assert divided == pytest.approx(float(loss), abs=1e-5)
    for name in gradients:
        assert_allclose(theirs[name], gradients[name], atol=1e-5, err_msg=name)


def test_a_batch_has_the_modules_inputs_and_a_weight_for_each_pair(tiny_bert, data):
    model, settings = nlm_jax.load(tiny_bert), {"model.name": tiny_bert, "train.batch_size": 8}
    batch = nlm_jax.batches("embed", data, settings=settings)(0)
    assert model.module(**batch["inputs"], key=None).shape[:2] == batch["inputs"]["ids"].shape
    assert batch["weights"].sum() == 8
    assert ((batch["targets"] >= 0).all(-1) == batch["weights"]).all()


def test_training_brings_matching_texts_together(run):
    model = nlm_jax.load(run)
    assert model.task == "embed"
    assert model.results["mrr"] > model.results["baseline"]["mrr"] + 0.2
    near, far = model(["great dull"] * 2, ["the film was dull and great", "fine poor"])
    assert near["similarity"] > far["similarity"] + 0.3
    vectors = model.embed(["great dull", "fine poor"])
    assert vectors[0] @ vectors[1] == pytest.approx(far["similarity"], abs=1e-5)


def test_graded_pairs_are_scored_by_correlation_and_others_by_rank(run):
    model, (firsts, seconds) = nlm_jax.load(run), zip(*pairs(12, seed=1), strict=True)
    cosines = model.embed(firsts) @ model.embed(seconds).T
    ranks = (cosines >= cosines.diagonal()[:, None]).sum(1)
    table = {"query": firsts, "passage": seconds}
    assert model.evaluate(table)["mrr"] == pytest.approx((1 / ranks).mean())
    expected = scipy.stats.spearmanr(cosines.diagonal(), range(12)).statistic
    assert model.evaluate(table | {"score": range(12)})["spearman"] == pytest.approx(expected)


@pytest.mark.peer
def test_sentence_transformers_gives_our_vectors_from_the_saved_folder(run, tmp_path):
    from sentence_transformers import SentenceTransformer

    model, texts = nlm_jax.load(run), ["a great film", "dull " * 40]
    model.save(tmp_path / "copy")
    for folder in (run / "model", tmp_path / "copy"):
        theirs = SentenceTransformer(str(folder), device="cpu").encode(texts)
        assert_allclose(model.embed(texts), theirs, atol=1e-5)


def test_pairs_that_may_not_match_are_not_learned_unasked(tiny_bert, tmp_path):
    rows = [(*pair, number % 5) for number, pair in enumerate(pairs(20))]
    path = helpers.write_csv(tmp_path / "a.csv", [("sentence1", "sentence2", "score"), *rows])
    result = helpers.nlm(
        "train", "embed", "--model", tiny_bert, "--data", path, "--out", tmp_path / "run"
    )
    assert result.exit_code == 2
    assert "grade its pairs in 'score'" in result.stderr
    shown = json.loads(helpers.nlm("data", "embed", path, "--json").stdout)
    assert shown["sample"][1] == {"text": rows[1][0], "pair": rows[1][1], "label": 1.0}


@pytest.mark.parametrize(
    ("header", "last", "message"),
    [
        (("question", "answer", "correct"), ["yes", "no"], "grade its pairs in 'correct'"),
        (("query", "passage", "relevance"), [0, 1, 2], "grade its pairs in 'relevance'"),
        (("question", "answer", "label"), [0], "grade its pairs in 'label'"),
        (("text", "label"), ["sport", "news"], "has labels in 'label'"),
    ],
)
def test_other_files_that_are_not_of_matches_are_refused(
    header, last, message, tiny_bert, tmp_path
):
    rows = [(*pair[: len(header) - 1], last[n % len(last)]) for n, pair in enumerate(pairs(20))]
    path = helpers.write_csv(tmp_path / "a.csv", [header, *rows])
    with pytest.raises(nlm_jax.NlmError, match=message):
        nlm_jax.train("embed", model=tiny_bert, data=path, out=tmp_path / "run")


def test_one_candidate_gets_no_perfect_score(run):
    with pytest.raises(nlm_jax.NlmError, match="nothing can be ranked"):
        nlm_jax.load(run).evaluate({"anchor": ["a film", "a book"], "positive": ["great"] * 2})
