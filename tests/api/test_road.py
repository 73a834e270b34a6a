"""The one road from a file to a model: `batches`, `fit`, `Model.of`, and `train` as the three."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import nlm_jax
from nlm_jax import models, ops, tokenizers
from nlm_jax.parameters import LowRank, split_parameters
from tests import helpers

DATA = {"data.max_length": 16, "train.batch_size": 8}
MESH = {"mesh.data": 2, "mesh.fsdp": 2}
OPTIM = {"optim.name": "adamw", "optim.lr": 1e-2, "optim.beta2": 0.99, "train.precision": "float32"}


class Mixer(nnx.Module):
    """It has no config and no cache, and fails on a row that is longer than its positions."""

    def __init__(self, vocab_size, seed=0):
        rngs = nnx.Rngs(seed)
        self.embed = nnx.Embed(vocab_size, 16, rngs=rngs)
        self.positions = nnx.Param(0.1 * rngs.normal((16, 16)))
        self.output = nnx.Linear(16, vocab_size, rngs=rngs)

    def __call__(self, ids, segments, key=None):
        x = self.embed(ids) + self.positions[: ids.shape[1]]
        visible = ops.causal_mask(ids.shape[1]) & ops.segment_mask(segments, segments)
        return self.output(x + ops.multi_head_attention(x, x, x, visible, heads=2))


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    path = tmp_path_factory.mktemp("road") / "story.txt"
    path.write_text(helpers.story(60))
    return path


@pytest.fixture(scope="module")
def tokenizer(story):
    return tokenizers.train_tokenizer("character", [story.read_text()], 100)


@pytest.fixture(scope="module")
def batches(story, tokenizer):
    return nlm_jax.batches("lm", story, tokenizer, settings=DATA)


def decoder(tokenizer):
    config = dataclasses.replace(helpers.SHAPES["gpt2"], vocab_size=tokenizer.vocab_size)
    return models.Decoder(config, rngs=nnx.Rngs(0))


def arrays(module):
    return split_parameters(module)[1]


def plain_loss(module, batch, key):
    losses = ops.cross_entropy(module(**batch["inputs"], key=key), batch["targets"])
    return (losses * batch["weights"]).sum(), batch["weights"].sum()


def test_a_batch_is_a_function_of_the_step_and_holds_the_text(batches, story, tokenizer):
    batch = batches(3)
    assert set(batch) == {"inputs", "targets", "weights"}
    jax.tree.map(assert_array_equal, batch, batches(3))
    assert not np.array_equal(batch["targets"], batches(4)["targets"])
    ids, segments = batch["inputs"]["ids"], batch["inputs"]["segments"]
    assert_array_equal(batch["weights"], segments > 0)
    for row, places in enumerate(segments == 1):
        window = [*ids[row, places][:1], *batch["targets"][row, places]]
        assert tokenizer.decode(window) in story.read_text()
    assert batches(10**6)["weights"].any()


def test_no_row_is_longer_than_the_stated_length(tokenizer):
    documents = [{"text": "the film was"[: 3 + n % 10]} for n in range(80)]
    batches = nlm_jax.batches("lm", documents, tokenizer, settings=DATA)
    assert max(batches(step)["targets"].shape[1] for step in range(20)) <= 16


@pytest.mark.parametrize("task", ["classify", "regress", "embed", "mlm", "translate"])
def test_other_tasks_have_batches_that_their_models_take(task, story, tiny_bert):
    rows = helpers.reviews(40)
    data = {
        "classify": [{"text": text, "label": label} for text, label in rows],
        "regress": [{"text": text, "score": len(text)} for text, _ in rows],
        "embed": [{"query": text, "passage": text[::-1]} for text, _ in rows],
        "translate": [{"source": text, "target": text} for text, _ in rows],
        "mlm": story,
    }[task]
    tokenizer = nlm_jax.load(tiny_bert).tokenizer
    batch = nlm_jax.batches(task, data, tokenizer, settings=DATA)(0)
    assert {"inputs", "targets", "weights"} <= set(batch)
    config = dataclasses.replace(helpers.SHAPES["original"], vocab_size=tokenizer.vocab_size)
    kinds = {"embed": models.Encoder, "translate": models.EncoderDecoder}
    kind = kinds.get(task, models.MaskedLanguageModel)
    if task in ("classify", "regress"):
        module = models.SequenceClassifier(config, models.HeadConfig(outputs=2), rngs=nnx.Rngs(0))
    else:
        module = kind(config, rngs=nnx.Rngs(0))
    outputs = jax.eval_shape(lambda: module(**batch["inputs"], key=jax.random.key(0)))
    assert len(jax.tree.leaves(outputs)[0]) == len(batch["targets"])


@pytest.mark.parametrize("mesh", [{"mesh.data": 4}, MESH], ids=["data", "fsdp"])
def test_train_is_batches_then_fit_then_a_model(story, tokenizer, batches, mesh, tmp_path):
    module, settings = Mixer(tokenizer.vocab_size), OPTIM | mesh
    by_hand = nlm_jax.fit(module, plain_loss, batches, steps=6, settings=settings)
    model = nlm_jax.train(
        "lm",
        model=module,
        tokenizer=tokenizer,
        data=story,
        out=tmp_path,
        settings=settings | DATA | {"train.steps": 6, "train.keep_best": False},
    )
    jax.tree.map(
        lambda a, b: assert_allclose(a, b, atol=1e-5), arrays(model.module), arrays(by_hand)
    )
    assert model.results["loss"] > 0

    ours = nlm_jax.Model.of(by_hand, tokenizer, task="lm")
    loaded = nlm_jax.load(tmp_path, module=Mixer(tokenizer.vocab_size, seed=1))
    longer = {"decode.max_new_tokens": 24}  # than its positions
    assert ours("the", settings=longer) == loaded("the", settings=longer)
    assert ours.evaluate(story)["loss"] == pytest.approx(loaded.evaluate(story)["loss"], rel=1e-4)
    ids = np.array([tokenizer.encode("the film")])
    logs = jax.nn.log_softmax(by_hand(ids, np.ones_like(ids))[0])
    expected = sum(logs[at - 1, ids[0, at]] for at in range(3, ids.shape[1]))
    assert ours.score("the", " film") == pytest.approx(float(expected), abs=1e-3)
    with pytest.raises(nlm_jax.NlmError, match="module="):
        nlm_jax.load(tmp_path)


def test_train_takes_a_loss_and_refuses_to_resume_without_it(story, tokenizer, tmp_path):
    def doubled(module, batch, key):
        total, weight = plain_loss(module, batch, key)
        return 2 * total, weight, {"plain": total / weight}

    settings = OPTIM | DATA | {"train.steps": 2, "train.log_every": 1}
    given = {"model": decoder(tokenizer), "tokenizer": tokenizer, "data": story, "out": tmp_path}
    model = nlm_jax.train("lm", loss=doubled, settings=settings, **given)
    first = helpers.logged(tmp_path)[0]
    assert first["loss"] == pytest.approx(2 * first["plain"], rel=1e-5)
    assert nlm_jax.load(tmp_path)("the") == model("the")  # A library's module needs no code.
    with pytest.raises(nlm_jax.NlmError, match=r"code\.loss was doubled"):
        nlm_jax.train("lm", settings=settings, **given)


def test_a_model_of_your_own_class_can_be_pickled(tokenizer):
    model = nlm_jax.Model.of(Mixer(tokenizer.vocab_size), tokenizer, task="lm")
    assert pickle.loads(pickle.dumps(model)).score("the", " film") == model.score("the", " film")


class Pair(nnx.Module):
    def __init__(self, student, teacher):
        self.student, self.teacher = student, teacher


def imitation(pair, batch, key):
    return jnp.mean((pair.student(**batch["inputs"]) - pair.teacher(**batch["inputs"])) ** 2)


STUDENT = nnx.PathContains("student")


def test_what_is_not_trainable_is_sharded_unchanged_and_in_no_checkpoint(
    tokenizer, batches, tmp_path
):
    def fit(teacher_seed):
        def build():
            return Pair(Mixer(tokenizer.vocab_size), Mixer(tokenizer.vocab_size, teacher_seed))

        optimizer = optax.adamw(1e-2, weight_decay=0.5)
        options = {"trainable": STUDENT, "optimizer": optimizer, "out": tmp_path, "settings": MESH}
        return nlm_jax.fit(build, imitation, batches, steps=3, **options)

    trained, before = fit(1), Mixer(tokenizer.vocab_size, 1)
    jax.tree.map(
        lambda a, b: assert_allclose(a, b, atol=1e-6), arrays(trained.teacher), arrays(before)
    )
    assert trained.teacher.positions[...].addressable_shards[0].data.size == 16 * 8
    assert not np.allclose(
        trained.student.positions[...], Mixer(tokenizer.vocab_size).positions[...]
    )
    stored = b"".join(helpers.contents(tmp_path).values())
    assert b"student.positions" in stored
    assert b"teacher" not in stored
    jax.tree.map(assert_array_equal, arrays(fit(1)), arrays(trained))
    with pytest.raises(nlm_jax.NlmError, match="frozen weights have other values"):
        fit(2)


def test_a_function_may_build_around_a_module_that_exists(tokenizer, batches):
    teacher = Mixer(tokenizer.vocab_size, 1)
    trained = nlm_jax.fit(
        lambda: Pair(Mixer(tokenizer.vocab_size), teacher), imitation, batches, steps=2
    )
    assert not np.allclose(trained.teacher.positions[...], teacher.positions[...])


def test_a_part_that_is_both_trained_and_frozen_is_refused(tokenizer, batches):
    shared = Mixer(tokenizer.vocab_size)
    with pytest.raises(nlm_jax.NlmError, match=r"nnx\.clone"):
        nlm_jax.fit(Pair(shared, shared), imitation, batches, steps=1, trainable=STUDENT)


def test_lora_adapts_only_the_trainable_part_and_saves_merged(tokenizer, batches, tmp_path):
    pair = Pair(decoder(tokenizer), decoder(tokenizer))

    def loss(pair, batch, key):
        return models.next_token_loss(pair.student, batch, key)

    settings = MESH | {"train.lora_rank": 2, "optim.lr": 0.1}
    trained = nlm_jax.fit(pair, loss, batches, steps=3, trainable=STUDENT, settings=settings)
    adapted = {name for name, array in arrays(trained).items() if isinstance(array, LowRank)}
    assert adapted == {f"student.stack.blocks.attention.{n}.kernel" for n in ("query", "value")}
    for name, array in arrays(trained).items():
        assert_array_equal(array.base if name in adapted else array, arrays(pair)[name])

    model = nlm_jax.Model.of(trained.student, tokenizer, task="lm")
    model.save(tmp_path / "merged")
    merged, inputs = nlm_jax.load(tmp_path / "merged"), batches(0)["inputs"].values()
    logits = [helpers.run(m, *inputs) for m in (merged.module, trained.student, pair.student)]
    assert_allclose(logits[0], logits[1], atol=1e-5)
    assert not np.allclose(logits[0], logits[2], atol=1e-3)
    assert model("the") == merged("the")


def test_a_finished_run_with_lora_gives_its_module_again_on_a_mesh(tokenizer, batches, tmp_path):
    options = {"steps": 2, "out": tmp_path, "settings": MESH | {"train.lora_rank": 2}}
    first, again = (nlm_jax.fit(decoder(tokenizer), plain_loss, batches, **options) for _ in "12")
    ids = np.arange(4)[None]
    assert_array_equal(first(ids), again(ids))


def test_calls_that_share_a_cache_trace_their_loss_once(tokenizer, batches):
    traced, cache, module = [], {}, Mixer(tokenizer.vocab_size)

    def loss(module, batch, key):
        traced.append(batch["targets"].shape)
        return plain_loss(module, batch, key)

    for steps in (2, 3):
        shared = nlm_jax.fit(module, loss, batches, steps=steps, cache=cache)
    assert len(traced) == len(set(traced))
    alone = nlm_jax.fit(module, loss, batches, steps=3)
    jax.tree.map(assert_array_equal, arrays(shared), arrays(alone))
