"""A user's classifier, regressor, embedder and translator on the road from a file to a model."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import nlm_jax
from nlm_jax import NlmError, models, tokenizers
from tests import helpers

ONE_DEVICE = {"mesh.data": 1}
PAIRS = {"source": ["red dog", "big cat", "old hen"], "target": ["rot", "gross", "alt"]}


class Words(nnx.Module):
    def __init__(self, vocab_size):
        self.embed = nnx.Embed(vocab_size, 16, rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(0.3, rngs=nnx.Rngs(1))

    def __call__(self, ids, segments, types=None, key=None):
        return self.dropout(self.embed(ids))


class Bag(nnx.Module):
    def __init__(self, vocab_size, outputs):
        self.words = Words(vocab_size)
        self.output = nnx.Linear(16, outputs, rngs=nnx.Rngs(2))

    def __call__(self, ids, segments, types, starts, key=None):
        return self.output(models.pool(self.words(ids, segments), segments, starts))


@pytest.fixture(scope="module")
def tokenizer():
    texts = [text for text, _ in helpers.reviews(200)] + PAIRS["source"] + PAIRS["target"]
    return tokenizers.train_tokenizer("word", texts, 200)


def table(rows):
    return dict(zip(("text", "label"), map(list, zip(*rows, strict=True)), strict=True))


def test_train_takes_a_classifier_of_your_own_and_serves_it_without_dropout(
    tokenizer, reviews, tmp_path
):
    settings = ONE_DEVICE | {"train.steps": 60, "optim.lr": 0.05}
    bag = Bag(tokenizer.vocab_size, 2)
    options = {"tokenizer": tokenizer, "data": reviews, "out": tmp_path, "settings": settings}
    model = nlm_jax.train("classify", model=bag, **options)
    assert model.results["accuracy"] > 0.9
    assert model.labels == nlm_jax.batches("classify", reviews, tokenizer).labels
    text = helpers.reviews(1)[0][0]
    ids = tokenizer.encode(text)
    logits = model.module.output(model.module.words.embed(np.array(ids)).mean(0))
    for prediction in model([text, text]):
        assert_allclose([*prediction["scores"].values()], jax.nn.softmax(logits), atol=1e-5)


def test_an_embedder_of_your_own_gives_the_mean_of_its_vectors(tokenizer):
    words = Words(tokenizer.vocab_size)
    vector = nlm_jax.Model.of(words, tokenizer, task="embed").embed("red dog")
    assert_allclose(vector, words.embed(np.array(tokenizer.encode("red dog"))).mean(0), atol=1e-6)


def test_several_labels_each_get_a_sigmoid(tokenizer):
    bag = Bag(tokenizer.vocab_size, 3)
    model = nlm_jax.Model.of(bag, tokenizer, task="classify", labels=[*"abc"], multi_label=True)
    logits = bag.output(bag.words.embed(np.array(tokenizer.encode("red dog"))).mean(0))
    assert_allclose([*model("red dog")["scores"].values()], jax.nn.sigmoid(logits), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "classify", "labels": {"a", "b", "c"}}, "are a set"),
        ({"task": "classify", "labels": ["a", "b"]}, "with 2 output"),
        ({"task": "regress"}, "with 1 output"),
        ({"task": "translate"}, "Subclass EncoderDecoder"),
    ],
)
def test_a_module_that_does_not_fit_its_task_is_refused(tokenizer, options, message):
    with pytest.raises(NlmError, match=message):
        nlm_jax.Model.of(Bag(tokenizer.vocab_size, 3), tokenizer, **options)


def squared_error(module, batch, key):
    errors = module(**batch["inputs"], key=key)[..., 0] - batch["targets"]
    return (errors**2 * batch["weights"]).sum(), batch["weights"].sum()


def test_your_own_loss_for_scores_is_in_the_files_units(tiny_bert, tmp_path):
    rows = [(text, 3 + (label == "positive")) for text, label in helpers.reviews(200)]
    settings = ONE_DEVICE | {"train.steps": 40, "optim.lr": 0.02, "train.recipe": "plain"}
    options = {"data": table(rows), "out": tmp_path, "settings": settings}
    model = nlm_jax.train("regress", model=tiny_bert, loss=squared_error, **options)
    assert 2.5 < model(rows[0][0])["value"] < 4.5


def test_the_librarys_regressor_learns_large_scores(tiny_bert, tmp_path):
    rows = [(text, 500 + 20 * (label == "positive")) for text, label in helpers.reviews(200)]
    base = nlm_jax.load(tiny_bert, head="regress")
    settings = ONE_DEVICE | {"train.steps": 60, "optim.lr": 0.01}
    options = {"data": table(rows), "out": tmp_path, "settings": settings}
    model = nlm_jax.train("regress", model=base.module, tokenizer=base.tokenizer, **options)
    assert model.results["rmse"] < 15


def test_a_trained_module_may_have_learned_the_scored_rows(trained, reviews, tmp_path):
    base = nlm_jax.load(trained)
    options = {"data": reviews, "out": tmp_path, "settings": ONE_DEVICE | {"train.steps": 1}}
    model = nlm_jax.train("classify", model=base.module, tokenizer=base.tokenizer, **options)
    assert "the score is too high" in model.results["headline"]["basis"]


def translator(tokenizer, **changes):
    sizes = {"layers": 1, "width": 32, "heads": 2, "feed_forward_width": 32, "dropout": 0.0}
    config = models.TransformerConfig(vocab_size=tokenizer.vocab_size, **sizes)
    return models.EncoderDecoder(dataclasses.replace(config, **changes), rngs=nnx.Rngs(0))


def test_a_translator_decodes_from_the_token_that_its_batches_start_with(tokenizer):
    framed = tokenizer.framed("end")
    batches = nlm_jax.batches("translate", PAIRS, framed, settings={"data.eval_share": 0})
    options = {"steps": 60, "settings": ONE_DEVICE | {"optim.lr": 0.01}}
    module = nlm_jax.fit(translator(framed), models.next_token_loss, batches, **options)
    assert batches(0)["inputs"]["ids"][0, 0] == module.config.start_id
    model = nlm_jax.Model.of(module, framed, task="translate")
    assert [out["text"].strip() for out in model(PAIRS["source"])] == PAIRS["target"]
    with pytest.raises(NlmError, match="start with the token 5"):
        nlm_jax.fit(translator(framed, start_id=5), models.next_token_loss, batches, **options)
