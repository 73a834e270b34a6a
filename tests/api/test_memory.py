"""The estimate of a run's memory, the defaults that follow it, and how memory grows."""

import dataclasses
import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import nlm_jax
from experiments.benchmarks import plans
from experiments.results import recorded
from nlm_jax import layers
from nlm_jax.data.batching.batches import Capacity, every_shape, inference_batches
from nlm_jax.inference import forward as inference
from nlm_jax.models import PRESETS, Decoder
from nlm_jax.parameters import LowRank
from nlm_jax.runtime import hardware
from nlm_jax.runtime.sharding import make_mesh
from tests import helpers, pretend_gpu
from tests.helpers import planned

LIVE = """
import json
from experiments.benchmarks.plans import CASES, MUON, measure
hybrid = CASES["llama-70b"]._replace(settings=MUON | {"mesh.fsdp": 32, "mesh.tensor": 2})
print(json.dumps([measure(c) for c in (hybrid, CASES["llama-8b-long"], CASES["llama-70b-lora"])]))
"""


def assert_is_true_to_xla(estimated, numbers):
    """Compare with XLA's two programs, since its own total takes evaluation from the estimate."""
    xla = numbers["memory_per_device"]
    peak = xla["arguments"] + xla["optimizer"] + max(xla["temporary"], xla["update"])
    assert estimated["total"] == pytest.approx(peak, rel=0.25)
    assert peak <= hardware.named_devices("1xh100").memory
    sent = sum(each["bytes"] for each in numbers["update_collectives"].values())
    assert sent <= 3 * estimated["gradients"]


@pytest.mark.parametrize("name", plans.CASES)
def test_a_plan_is_within_a_quarter_of_what_xla_was_recorded_to_need(name):
    found, summary = (
        recorded("benchmark-plans")["cases"][name],
        plans.plan(plans.CASES[name]).summary(),
    )
    assert all(summary["config"][key] == found[key] for key in found if "." in key)
    assert_is_true_to_xla(summary["memory_per_device"], found["xla"])


@pytest.mark.slow
@pytest.mark.cuda
def test_large_plans_are_within_a_quarter_of_xlas_and_muon_stays_in_its_shards():
    environment = os.environ | {"XLA_FLAGS": "", "PYTHONPATH": os.environ.get("NLM_CUDA_PATH", "")}
    for case in json.loads(subprocess.check_output([sys.executable, "-c", LIVE], env=environment)):
        assert_is_true_to_xla(case["estimated"], case["xla"])
        assert "all-gather" not in case["xla"]["update_collectives"]


@pytest.mark.parametrize("rows", [4, 8])
def test_the_defaults_leave_room_for_the_models_own_state(rows):
    def needed(**stated):
        settings = {"model.name": "gpt2-774m", "train.batch_size": rows} | stated
        return planned("lm", settings, "1xl4").summary()["memory_per_device"]["total"]

    assert needed() <= 18e9 < needed(**{"train.accumulate": 1, "train.rematerialize": "cheap"})


def test_a_plan_without_data_has_the_settings_and_memory_of_the_run(tmp_path):
    np.save(data := tmp_path / "ids.npy", np.arange(400_000) % 50_256)
    settings = {"model.name": "gpt2-355m", "train.batch_size": 32, "data.max_length": 1024}
    both = (planned("lm", settings | more, "1xl4") for more in ({}, {"data.train": str(data)}))
    (parts, bare), (own_parts, own) = (
        (p.accumulate, p.summary()["memory_per_device"]) for p in both
    )
    assert parts == own_parts > 1
    assert bare == pytest.approx(own)


def test_inference_on_a_gpu_takes_less_where_the_weights_leave_less():
    config, mesh, l4 = PRESETS["llama-3.1-8b"], make_mesh(data=1), hardware.named_devices("1xl4")
    free, tight = (inference.capacity_for(config, held, mesh, l4).tokens for held in (0, 16e9))
    assert tight * 4 * config.vocab_size < 2e9 and tight < free


@pytest.mark.parametrize("lengths", [[170, 5, 5, 5, 5], [4] * 20, [9], [40] * 900])
def test_inference_on_hopper_has_few_texts_in_a_row_and_only_shapes_that_are_warmed_up(lengths):
    def shapes(batches):
        return {(*placement.shape, length) for placement, length in batches}

    capacity = Capacity(tokens=2**15, texts=16)
    warm = shapes(every_shape(256, capacity))
    assert shapes(inference_batches(np.array(lengths), capacity)) <= warm
    assert max(slots for _, slots, _ in warm) == 16


@pytest.mark.parametrize("lengths", [[1], [3, 20, 7], [24] * 50, [5] * 9000])
@pytest.mark.parametrize("max_length", [24, None])
def test_a_users_module_gets_each_example_in_a_row_that_it_has_positions_for(lengths, max_length):
    module, mesh = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), make_mesh(data=2)
    lengths, placed = np.array(lengths), []
    for placement, length in inference.batches(module, lengths, mesh, max_length):
        assert (len(placement) % 2, placement.shape[1]) == (0, 1)
        placed += (examples := placement[placement >= 0].tolist())
        assert lengths[examples].max() <= length <= (max_length or lengths.max())
    assert sorted(placed) == list(range(len(lengths)))


class Sharper(layers.Attention):
    def attend(self, queries, *others, **options):
        return super().attend(2 * queries, *others, **options)


class Nearer(layers.Attention):
    def score_bias(self, positions, key_positions):
        return -0.01 * jnp.abs(positions[:, None, :, None] - key_positions[:, None, None])


class Sowing(layers.Attention):
    def attend(self, queries, *others, **options):
        self.sow(nnx.Intermediate, "size", (queries**2).mean())
        return super().attend(queries, *others, **options)


def narrow_decoder(kind, window=None):
    config = dataclasses.replace(helpers.SHAPES["llama"], attention_class=kind, window=window)
    return helpers.randomised(lambda rngs: Decoder(config, rngs=rngs))


@pytest.mark.parametrize(
    ("kind", "window"), [(None, None), (None, 3000), (Sharper, None), (Nearer, None)]
)
def test_a_bare_decoders_memory_is_linear_in_the_length(kind, window):
    def memory(length):
        ids, gradient = np.ones((1, length), np.int32), nnx.grad(lambda m, *x: m(*x).sum())
        compiled = jax.jit(gradient).lower(narrow_decoder(kind, window), ids, ids).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert memory(16_384) <= 5 * memory(4096)


@pytest.mark.parametrize(("task", "model"), [("lm", "llama-tiny"), ("mlm", "bert-tiny")])
def test_a_training_steps_memory_is_linear_in_the_length(task, model):
    def memory(length):
        settings = helpers.SMALL | {"model.name": model, "model.layers": 2}
        settings |= {"data.max_length": length, "tokenizer.vocab_size": 100}
        plan = planned(task, settings).on(jax.devices())
        step = plan.step().trace(plan.batch).lower().compile()
        return step.memory_analysis().temp_size_in_bytes, plan.summary()["memory_per_device"]

    (short, _), (long, estimate) = memory(4096), memory(16_384)
    assert long <= 5 * short
    assert 0.75 * long <= estimate["total"] <= 1.5 * long


@pytest.mark.parametrize("kind", [Sharper, Nearer, Sowing])
def test_a_variant_of_attention_gives_the_same_in_blocks(kind, monkeypatch):
    def results():
        def loss(model):
            return (nnx.capture(model, nnx.Intermediate)(ids, segments)[0] ** 2).mean()

        return jax.tree.leaves(jax.jit(nnx.value_and_grad(loss))(narrow_decoder(kind)))

    ids = np.random.default_rng(0).integers(12, size=(2, 21))
    segments = np.repeat([[1, 2, 0], [1, 1, 1]], 7, axis=1)
    expected = results()
    for module in ("kernels.blockwise", "layers.attention"):
        monkeypatch.setattr(f"nlm_jax.{module}.LONGEST_PLAIN", 8)
    monkeypatch.setattr("nlm_jax.kernels.blockwise.BLOCK", 8)
    for ours, plain in zip(results(), expected, strict=True):
        np.testing.assert_allclose(ours, plain, atol=1e-5)


@pytest.mark.slow
def test_lora_evaluates_and_saves_without_adding_up_a_whole_stack(tmp_path, monkeypatch):
    def one_layer_only(update, add_up=LowRank.__jax_array__):
        added.append(update.shape)
        return add_up(update)

    added, released = [], helpers.RELEASED / "format-2"
    monkeypatch.setattr(LowRank, "__jax_array__", one_layer_only)
    settings = {"train.lora_rank": 2, "train.steps": 4, "train.keep_every": 4, "optim.lr": 0.1}
    settings |= {"mesh.fsdp": 4, "decode.max_new_tokens": 3, "train.precision": "float32"}
    base, data = released / "deep-encoder-decoder/model", released / "pairs.tsv"
    model = nlm_jax.train("translate", model=base, data=data, out=tmp_path, settings=settings)
    assert set(added) == {(8, 8)}
    assert model.results["loss"] == pytest.approx(helpers.logged(tmp_path)[-1]["eval_loss"], 1e-4)


def test_weights_that_are_stored_in_bfloat16_stay_so_until_the_module_is_asked_for(tmp_path):
    nlm_jax.load(helpers.RELEASED / "format-2/decoder").save(tmp_path, dtype="bfloat16")
    options = {"settings": {"decode.max_new_tokens": 4}}

    def answers(model):
        return model("the film", **options), model.score("the", "film")

    def held(module):
        return {str(array.dtype) for array in jax.tree.leaves(module) if array.ndim > 2}

    text, score = answers(nlm_jax.load(tmp_path))
    with pretend_gpu.as_h100s():
        model = nlm_jax.load(tmp_path)
        assert answers(model) == (text, pytest.approx(score, abs=1e-5))
    assert held(model._module) == {"bfloat16"}
    assert held(model.module) == {"float32"} and model.module is model.module
