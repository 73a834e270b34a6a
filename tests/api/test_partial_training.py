"""A frozen encoder, and LoRA."""

import itertools

import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

import nlm_jax
from nlm_jax import NlmError, hub
from nlm_jax.config.run import TrainConfig
from nlm_jax.hub import ModelSpec
from nlm_jax.hub.model_config import FolderConfig
from nlm_jax.tokenizers import train_tokenizer
from nlm_jax.training.partition import Partition
from nlm_jax.training.trainer import Trainer
from tests import helpers


def changes(start, run):
    before, after = load_file(start / "model.safetensors"), helpers.saved_weights(run)
    differences = {name: after[name] - value for name, value in before.items()}
    return {name: difference for name, difference in differences.items() if difference.any()}


def test_under_a_frozen_encoder_only_the_head_changes(tiny_bert, reviews, tmp_path):
    helpers.train(tiny_bert, reviews, tmp_path, {"train.freeze": True, "train.steps": 5})
    assert set(changes(tiny_bert, tmp_path)) == {
        "bert.pooler.dense.weight",
        "bert.pooler.dense.bias",
    }


@pytest.mark.slow
def test_lora_changes_queries_and_values_by_its_rank_and_resumes_exactly(
    tiny_bert, reviews, tmp_path, monkeypatch
):
    def stop(self, step, start=Trainer._start_step):
        return start(self, step) if step < 70 else 1 / 0

    settings = {"train.lora_rank": 2}
    helpers.train(tiny_bert, reviews, tmp_path / "whole", settings)
    changed = {n: c for n, c in changes(tiny_bert, tmp_path / "whole").items() if "pooler" not in n}
    assert [name.split(".")[-2] for name in sorted(changed)] == 2 * ["query", "value"]
    assert {np.linalg.matrix_rank(change, tol=1e-5) for change in changed.values()} == {2}

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "_start_step", stop)
        helpers.train(tiny_bert, reviews, tmp_path / "cut", settings)
    helpers.train(tiny_bert, reviews, tmp_path / "cut", settings)
    helpers.assert_same_weights(tmp_path / "cut", tmp_path / "whole")


@pytest.mark.parametrize(
    ("shape", "task", "matrices"), [("llama", "lm", 4), ("original", "translate", 12)]
)
def test_lora_adapts_every_attention_of_the_other_families(
    shape, task, matrices, reviews, tmp_path
):
    config = FolderConfig.describing(
        helpers.SHAPES[shape], "decoder" if task == "lm" else "encoder-decoder"
    )
    tokenizer = train_tokenizer("word", helpers.story(20), 12).framed("end")
    spec = ModelSpec(shape, config, tokenizer)
    hub.save(spec, helpers.random_model(shape), tmp_path / "start", {})
    settings = {"train.lora_rank": 1, "train.steps": 2, "data.eval_share": 0}
    helpers.train(tmp_path / "start", reviews, tmp_path / "run", settings, task)
    changed = changes(tmp_path / "start", tmp_path / "run").values()
    assert len(changed) == matrices
    assert all(np.all(np.linalg.matrix_rank(change, tol=1e-5) == 1) for change in changed)


@pytest.mark.peer
def test_lora_follows_a_side_branch_in_pytorch_step_for_step(trained, tmp_path):
    import torch

    from tests.hub.test_parity import their_inputs, their_model

    rows = [(text, "positive" if len(text) % 2 else "negative") for text, _ in helpers.reviews(16)]
    data = helpers.write_csv(tmp_path / "data.csv", [("text", "label"), *rows])
    settings = {"train.lora_rank": 2, "train.steps": 6, "model.dropout": 0, "data.eval_share": 0}
    settings |= {"optim.warmup": 0, "optim.weight_decay": 0, "optim.clip": 1e9}
    settings |= {"train.class_weights": "none"}
    helpers.train(trained, data, tmp_path / "run", settings)

    theirs = their_model(trained / "model")[0]
    names = ["query.kernel", "value.kernel"]
    lora = Partition.of(nlm_jax.load(trained).encoder, nnx.Param, False, TrainConfig(lora_rank=2))
    start = {name.partition("attention.")[2]: factor for name, factor in lora.trained.items()}
    sides = {name: torch.tensor(np.array(x), requires_grad=True) for name, x in start.items()}
    *blocks, _pooling_layer = theirs.bert.encoder.layer
    for (at, layer), name in itertools.product(enumerate(blocks), names):
        getattr(layer.attention.self, name.partition(".")[0]).register_forward_hook(
            lambda _, x, y, at=at, n=name: y + x[0] @ sides[f"{n}.a"][at] @ sides[f"{n}.b"][at]
        )
    head = [*theirs.bert.pooler.parameters(), *theirs.classifier.parameters()]
    optimizer = torch.optim.Adam([*sides.values(), *head])
    inputs = their_inputs(trained / "model", [(text,) for text, _ in rows])
    labels = torch.tensor([int(label == "positive") for _, label in rows])
    for step, line in enumerate(helpers.logged(tmp_path / "run")):
        loss = theirs(**inputs, labels=labels).loss
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-3)
        loss.backward()
        optimizer.param_groups[0]["lr"] = 5e-3 * (1 - step / 6)
        optimizer.step()
        optimizer.zero_grad()
    change = changes(trained / "model", tmp_path / "run")[
        "bert.encoder.layer.1.attention.self.value.weight"
    ]
    expected = (sides["value.kernel.a"][1] @ sides["value.kernel.b"][1]).T.detach()
    np.testing.assert_allclose(change, expected, atol=1e-4)


def test_lora_starts_as_the_model_it_adapts():
    module = helpers.random_model("gpt2")
    lora = Partition.of(module, nnx.Param, False, TrainConfig(lora_rank=3))
    layers, matrices, width = 2, 2, 16
    assert sum(array.size for array in lora.trained.values()) == layers * matrices * 3 * 2 * width
    ids = np.array([[1, 2, 3]])
    np.testing.assert_allclose(helpers.run(lora.module(), ids), helpers.run(module, ids), atol=1e-6)


def test_lora_is_refused_on_random_weights(reviews, tmp_path):
    with pytest.raises(NlmError, match="has random weights"):
        nlm_jax.train("lm", data=reviews, out=tmp_path, settings={"train.lora_rank": 4})
