"""The named optimizers and schedules, beside optax's and their definitions."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from nlm_jax import NlmError
from nlm_jax.config.run import OptimConfig
from nlm_jax.runtime.sharding import make_mesh
from nlm_jax.training import optimizers
from nlm_jax.training.config import TrainerConfig
from tests import helpers

CONFIG = OptimConfig(beta1=0.8, beta2=0.9, eps=1e-3, weight_decay=0.1)
SHAPES = {"blocks.up.kernel": (2, 6, 9), "blocks.up.bias": (2, 9), "tokens": (7, 6)}


def draw(seed):
    generator = np.random.default_rng(seed)
    return {name: generator.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}


def after_three_steps(optimizer):
    @jax.jit
    def step(parameters, state, gradients):
        updates, state = optimizer.update(gradients, state, parameters)
        return optax.apply_updates(parameters, updates), state

    parameters = draw(0)
    state = optimizer.init(parameters)
    for seed in (1, 2, 3):
        parameters, state = step(parameters, state, draw(seed))
    return parameters


DECAYS = {name: not name.endswith("bias") for name in SHAPES}
PEERS = {
    "adamw": optax.adamw(0.1, 0.8, 0.9, 1e-3, weight_decay=0.1, mask=DECAYS),
    "lion": optax.lion(0.1, 0.8, 0.9, weight_decay=0.1, mask=DECAYS),
    # optax does not multiply Adafactor's weight decay by the rate.
    "adafactor": optax.adafactor(
        0.1, multiply_by_parameter_scale=False, weight_decay_rate=0.01, weight_decay_mask=DECAYS
    ),
    "sgd": optax.chain(optax.sgd(0.1, momentum=0.8), optax.add_decayed_weights(-0.01, mask=DECAYS)),
}


@pytest.mark.parametrize("name", PEERS)
def test_a_named_optimizer_is_optaxs(name):
    ours = after_three_steps(optimizers.build(dataclasses.replace(CONFIG, name=name), 0.1))
    jax.tree.map(
        lambda a, b: assert_allclose(a, b, atol=1e-6), ours, after_three_steps(PEERS[name])
    )


def test_muon_orthogonalises_each_layers_matrix_and_leaves_embeddings_to_adam():
    muon = optimizers.build(OptimConfig(name="muon", beta2=0.9, weight_decay=0), 1.0)
    gradients = draw(1)
    updates, _ = jax.jit(muon.update)(gradients, muon.init(gradients), gradients)
    for update, gradient in zip(
        *(t["blocks.up.kernel"] for t in (updates, gradients)), strict=True
    ):
        left, _, right = np.linalg.svd(gradient, full_matrices=False)
        # Newton-Schulz leaves the singular values between about 0.7 and 1.2.
        values = -left.T @ update @ right.T / (0.2 * 9**0.5)
        assert_allclose(values, np.eye(6), atol=0.35)
        assert_allclose(values - np.diag(np.diag(values)), 0, atol=1e-3)
    signs = updates["tokens"] / np.sign(gradients["tokens"])
    assert signs.max() < 0 and np.ptp(signs) < 1e-3


@pytest.mark.parametrize(
    ("precision", "spec", "tolerance"),
    [
        ("float32", (), 1e-5),
        ("float32", (None, "fsdp", "tensor"), 1e-5),
        ("float32", (None, "tensor", None), 1e-5),
        ("float32", ("tensor", None, "fsdp"), 1e-5),
        ("bfloat16", (None, "tensor", "fsdp"), 5e-3),
    ],
)
def test_muon_is_optaxs_however_its_matrices_are_sharded(precision, spec, tolerance, monkeypatch):
    monkeypatch.setitem(SHAPES, "blocks.up.kernel", (6, 10, 4))
    shardings = {"blocks.up.kernel": jax.NamedSharding(make_mesh(1, 2, 2), jax.P(*spec))}
    config = dataclasses.replace(CONFIG, name="muon", weight_decay=0)
    layers = dict.fromkeys(SHAPES) | {"blocks.up.kernel": optax.contrib.MuonDimensionNumbers(1, 2)}
    options = {"eps": 1e-3, "adam_b1": 0.8, "adam_b2": 0.9, "consistent_rms": 0.2}
    theirs = optax.contrib.muon(0.1, muon_weight_dimension_numbers=layers, **options)
    ours = after_three_steps(optimizers.build(config, 0.1, precision, shardings))
    jax.tree.map(
        lambda a, b: assert_allclose(a, b, atol=tolerance), ours, after_three_steps(theirs)
    )


@pytest.mark.parametrize(
    ("name", "after_warmup"),
    [
        ("linear", optax.linear_schedule(2, 0, 90)),
        ("cosine", optax.cosine_decay_schedule(2, 90)),
        ("constant", optax.constant_schedule(2)),
        ("wsd", optax.linear_schedule(2, 0, 20, transition_begin=70)),
        ("inverse_sqrt", lambda steps: 2 * np.sqrt(11 / (11 + steps))),
    ],
)
def test_a_schedule_rises_in_a_line_and_then_has_its_shape(name, after_warmup):
    schedule = TrainerConfig(
        steps=100, optim=OptimConfig(lr=2, schedule=name, warmup=0.5, warmup_steps=10)
    )
    rates = np.array(list(map(schedule.learning_rate, range(100))))
    assert_allclose(rates[:11], np.linspace(0, 2, 12)[1:])
    assert_allclose(rates[10:], after_warmup(np.arange(90)), atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "optimizer"),
    [({"optim.name": "muon", "optim.ema": 0.5}, None), ({"optim.lr": None}, optax.lion(2e-3))],
    ids=["named", "own"],
)
def test_a_task_learns_with_another_optimizer_and_keeps_to_it(
    settings, optimizer, tiny_bert, reviews, tmp_path
):
    settings = settings | {"train.recipe": "plain"}
    model = helpers.train(tiny_bert, reviews, tmp_path, settings, optimizer=optimizer)
    assert model.results["accuracy"] > 0.9
    with pytest.raises(NlmError, match=r"optim\.name was muon|code\.optimizer was optax"):
        helpers.train(tiny_bert, reviews, tmp_path, {"train.recipe": "plain"})
