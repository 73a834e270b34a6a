"""The same run on any mesh."""

import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import nlm_jax
from nlm_jax import NlmError, ops
from nlm_jax.kernels import chunked_loss
from nlm_jax.ops import losses
from nlm_jax.parameters import split_parameters
from nlm_jax.training.trainer import Trainer
from tests import helpers

MESHES = {
    "one": {"data": 1},
    "data": {"data": 8},
    "fsdp": {"fsdp": 8},
    "mixed": {"fsdp": 4, "tensor": 2},
}
PRESETS = {"classify": "bert-tiny", "lm": "llama-tiny", "translate": "transformer-tiny"}


def train_on_each_mesh(task, folder):
    """Print each run's log, and the shares of its arrays that one device holds."""
    rows, shares, take_steps = helpers.reviews(64), {}, Trainer._take_steps
    table = [("text", "label"), *rows] if task != "translate" else [(t, t[::-1]) for t, _ in rows]
    data = helpers.write_csv(folder / "data.csv", table)

    def held(tree):
        arrays = jax.tree.leaves(tree)
        return sum(a.addressable_shards[0].data.size for a in arrays) / sum(a.size for a in arrays)

    def watched(trainer):
        shares.update(parameters=held(trainer.state[0]), optimizer=held(trainer.state[1]))
        return take_steps(trainer)

    Trainer._take_steps = watched
    for name, mesh in MESHES.items():
        settings = helpers.SMALL | {"train.steps": 20, "train.batch_size": 16, "mesh.data": None}
        settings |= {"train.log_every": 1, "train.eval_every": 20, "tokenizer.name": "character"}
        settings |= {"optim.lr": 2e-3, "decode.max_new_tokens": 4, "mesh": mesh}
        model = nlm_jax.train(
            task, model=PRESETS[task], data=data, out=folder / name, settings=settings
        )
        shares["loaded"] = held(split_parameters(model.module)[1])
        log = [line.get("loss") or line["eval_loss"] for line in helpers.logged(folder / name)]
        print(json.dumps({"losses": log, "bleu": model.results.get("chrf"), "shares": shares}))


@pytest.mark.slow
@pytest.mark.parametrize("task", PRESETS)
def test_eight_devices_give_one_devices_losses_and_really_split_the_state(task, tmp_path):
    code = (
        "from pathlib import Path; from tests.training.test_sharding import train_on_each_mesh; "
        f"train_on_each_mesh({task!r}, Path({str(tmp_path)!r}))"
    )
    environment = {"JAX_NUM_CPU_DEVICES": "8"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | environment)
    one, data, fsdp, mixed = helpers.json_lines(printed)
    assert len(one["losses"]) == 21
    for run in (data, fsdp, mixed):
        assert_allclose(run["losses"], one["losses"], atol=1e-4, rtol=0)
        assert run["bleu"] == one["bleu"]
    assert set(data["shares"].values()) == {1}
    # Norms and biases are whole, and in a model this small they count.
    assert max(fsdp["shares"].values()) < 1.3 / 8
    assert max(mixed["shares"].values()) < 1.8 / 8


def test_a_folder_loads_into_its_shards_and_predicts_the_same(trained):
    whole = nlm_jax.load(trained, settings={"mesh.data": 1})
    split = nlm_jax.load(trained, settings={"mesh.fsdp": 2, "mesh.tensor": 2})
    parameters = split_parameters(split.module)[1]
    for name, array in split_parameters(whole.module)[1].items():
        np.testing.assert_array_equal(parameters[name], array)
    up = parameters["encoder.stack.blocks.feed_forward.up.kernel"]
    assert (up.shape, up.addressable_shards[0].data.shape) == ((2, 16, 32), (2, 8, 16))
    assert split("a great film")["scores"] == pytest.approx(
        whole("a great film")["scores"], abs=1e-6
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mesh.fsdp": 3}, r"auto x 3 x 1, but JAX sees 4 device.*\n.*: 1 x 4 x 1"),
        ({"mesh.tensor": 4}, r"does not divide the model's 2 heads.\nSet it to one of 1, 2\."),
    ],
)
def test_what_does_not_fit_the_devices_gets_what_does(
    tiny_bert, reviews, tmp_path, settings, message
):
    with pytest.raises(NlmError, match=message):
        helpers.train(tiny_bert, reviews, tmp_path / "run", {"mesh.data": "auto"} | settings)


def test_a_batch_that_leaves_devices_idle_gets_sizes_that_do_not():
    planned = helpers.nlm("plan", "lm", "--set=train.batch_size=3")
    assert planned.exit_code == 0 and "some are idle.\nSet it to 4, 8" in planned.stderr


@pytest.mark.slow
def test_rematerialising_changes_no_loss_even_with_dropout_and_lora(tiny_bert, reviews, tmp_path):
    def log(name, settings):
        common = {"train.steps": 6, "train.log_every": 1, "data.eval_share": 0, "mesh.fsdp": 2}
        helpers.train(
            tiny_bert, reviews, tmp_path / name, common | {"train.lora_rank": 2} | settings
        )
        return [[line["loss"], line["gradient_norm"]] for line in helpers.logged(tmp_path / name)]

    assert_allclose(log("again", {"train.rematerialize": True}), log("kept", {}), rtol=1e-4)


def test_a_loss_in_chunks_has_the_plain_gradients_and_never_holds_all_the_logits(monkeypatch):
    generator = np.random.default_rng(0)
    x, table = generator.normal(size=(2, 63, 4)), generator.normal(size=(500, 4))
    labels, weights = generator.integers(500, size=(2, 63)), generator.random((2, 63))

    def plain(x, table):
        return 3 * (ops.cross_entropy(x @ table.T, labels, smoothing=0.1) * weights).sum()

    def chunked(x, table):
        return 3 * losses.vocabulary_loss(x, table, labels, weights, smoothing=0.1)

    monkeypatch.setattr(chunked_loss, "LOGITS_AT_ONCE", 4000)
    expected, found = (
        jax.jit(jax.value_and_grad(loss, (0, 1))).lower(x, table).compile()
        for loss in (plain, chunked)
    )
    jax.tree.map(
        lambda a, b: assert_allclose(a, b, rtol=1e-4, atol=1e-4),
        found(x, table),
        expected(x, table),
    )
    assert_allclose(jax.jit(chunked)(x, table), expected(x, table)[0], rtol=1e-5)
    all_logits = 4 * labels.size * len(table)
    assert found.memory_analysis().temp_size_in_bytes < all_logits / 2
    assert expected.memory_analysis().temp_size_in_bytes >= all_logits
