"""What changes on a GPU, as far as a CPU can show it."""

import dataclasses
import json
import os
import re
import subprocess

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

from nlm_jax.api.train import configured, prepared
from nlm_jax.config.settings import apply
from nlm_jax.decoding import generate
from nlm_jax.inference import forward as inference
from nlm_jax.kernels import chunked_loss, layer_loop
from nlm_jax.layers import kernel_choice
from nlm_jax.models import PRESETS, Decoder, Encoder
from nlm_jax.planning.defaults import resolve_config
from nlm_jax.runtime import hardware
from nlm_jax.runtime.sharding import make_mesh
from tests import helpers
from tests.helpers import planned

TINY_LM = {"model.name": "llama-tiny", "model.layers": 2, "data.max_length": 32}
IDS = np.random.default_rng(0).integers(0, 12, (3, 200))


def reduced_over_the_gradient(summary):
    collectives = summary["compiled"]["collectives"]
    reduced = sum(each["bytes"] for kind, each in collectives.items() if "reduce" in kind)
    return reduced / (4 * summary["parameters"])


@pytest.mark.slow
@pytest.mark.cuda
def test_a_step_for_two_hosts_of_h100s_is_in_bfloat16_fused_and_reduced_once(tmp_path):
    settings = {"model.name": "llama-135m", "model.layers": 2, "model.tied_output": False}
    settings |= {"data.max_length": 512, "train.batch_size": 64, "train.accumulate": 2}
    command = [*helpers.NLM, "plan", "lm", "--devices", "16xh100", "--hlo", tmp_path / "step.txt"]
    environment = os.environ | {"XLA_FLAGS": "", "PYTHONPATH": os.environ.get("NLM_CUDA_PATH", "")}
    flags = helpers.as_flags(settings | {"mesh.fsdp": 8})
    summary = json.loads(subprocess.check_output([*command, *flags, "--json"], env=environment))
    program = (tmp_path / "step.txt").read_text()

    assert summary["mesh"] == {"data": 2, "fsdp": 8, "tensor": 1}
    assert summary["compiled"]["attention_kernel"] == "cudnn"
    # Within a host it is reduced whole, and between the hosts each device has an eighth.
    assert 1 <= reduced_over_the_gradient(summary) <= 1.01 + 1 / 8
    assert '"mask_type": "CAUSAL"' in program
    assert "512,512]" not in program  # Neither a mask nor the weights are ever stored.
    results = re.findall(r"= (.*) (?:fusion|custom-call)\(", program)
    hidden = re.findall(r"(\w+)\[(?:2,512|1024),1536\]", " ".join(results))
    assert set(hidden) == {"bf16"}
    update = (tmp_path / "step.update.txt").read_text()
    assert "all-to-all" in update
    # No matrix is gathered, but only NorMuon's one number for each neuron of the two layers.
    gathered = " ".join(re.findall(r"= (.*) all-gather(?:-done)?\(", update))
    assert set(re.findall(r"\[(.*?)\]", gathered)) <= {"2,576", "2,1536"}


@pytest.mark.slow
@pytest.mark.cuda
def test_packed_rows_with_wide_heads_compile_deterministically_without_a_mask(tmp_path):
    lines = (json.dumps({"text": helpers.story(1 + n % 40, n)}) for n in range(200))
    (data := tmp_path / "documents.jsonl").write_text("\n".join(lines))
    settings = TINY_LM | {"data.max_length": 384, "model.head_width": 256, "tokenizer.name": "word"}
    settings |= {"train.deterministic": True, "train.batch_size": 16}
    command = [*helpers.NLM, "plan", "lm", "--devices", "1xh100", "--hlo", tmp_path / "step.hlo"]
    environment = os.environ | {"XLA_FLAGS": "", "PYTHONPATH": os.environ.get("NLM_CUDA_PATH", "")}
    subprocess.run(
        [*command, "--data", data, *helpers.as_flags(settings)], env=environment, check=True
    )
    program = (tmp_path / "step.hlo").read_text()
    assert set(re.findall(r"__cudnn\$(\w+)", program)) == {"fmhaSoftmax", "fmhaSoftmaxBackward"}
    assert int(re.search(r'"max_seg_per_batch": ?(\d+)', program)[1]) > 1


def test_compiling_without_the_plug_in_says_what_to_install(monkeypatch):
    monkeypatch.setattr("importlib.metadata.Distribution.discover", lambda **_: iter(()))
    result = helpers.nlm("plan", "lm", "--devices", "8xh100", "--compile")
    assert (result.exit_code, '".[cuda]"' in result.stderr) == (2, True)


@pytest.mark.parametrize("mesh", [{"mesh.data": 4}, {"mesh.fsdp": 4}])
@pytest.mark.parametrize("accumulate", [1, 4])
def test_gradients_are_reduced_once_whatever_the_chunks_and_micro_batches(
    mesh, accumulate, monkeypatch
):
    monkeypatch.setattr(chunked_loss, "LOGITS_AT_ONCE", 2**12)
    settings = {"train.batch_size": 16, "train.accumulate": accumulate, "model.tied_output": False}
    plan = planned("lm", TINY_LM | settings | mesh)
    summary = plan.summary() | {"compiled": plan.compiled().numbers}
    assert 0.5 < reduced_over_the_gradient(summary) <= 1.1


@pytest.mark.parametrize("rows", [16, 32, 50, 64])
def test_micro_batches_divide_the_batch(rows):
    settings = {"model.name": "gpt2-124m", "data.max_length": 256, "mesh.data": 1}
    plan = planned("lm", settings | {"train.batch_size": rows})
    assert 1 < plan.accumulate < rows
    assert len(plan.batch["targets"]) <= rows * 1.04


@pytest.mark.parametrize("shape", ["gpt2", "llama", "local and global"])
def test_bfloat16_stores_the_cache_in_it_and_gives_float32_logits_and_gradients(shape):
    config = dataclasses.replace(helpers.SHAPES[shape], precision="bfloat16")
    model, ids = nnx.eval_shape(lambda: Decoder(config, rngs=nnx.Rngs(0))), IDS[:, :8]

    def results(model):
        gradients = nnx.grad(lambda model: model(ids).sum())(model)
        return model.start(ids, np.ones_like(ids), 4)[1].layers, (model(ids), gradients)

    cache, others = jax.eval_shape(results, model)
    assert {str(array.dtype) for array in jax.tree.leaves(cache)} == {"bfloat16"}
    assert {str(array.dtype) for array in jax.tree.leaves(others)} == {"float32"}


@pytest.mark.parametrize("read", [None, np.array([[0], [5], [9]])])
def test_unrolled_layers_give_the_loops_outputs_and_gradients(read, monkeypatch):
    config = dataclasses.replace(helpers.SHAPES["local and global"], causal=False, layers=3)
    model = helpers.randomised(lambda rngs: Encoder(config, rngs=rngs))

    def results():
        def loss(model):
            return (model(IDS, read=read, key=jax.random.key(1)) ** 3).mean()

        traced = jax.jit(nnx.value_and_grad(loss)).trace(model)
        return "scan" in str(traced.jaxpr), jax.tree.leaves(traced.lower().compile()(model))

    had_a_loop, expected = results()
    monkeypatch.setattr(layer_loop, "platform", lambda: "gpu")
    has_a_loop, found = results()
    assert (had_a_loop, has_a_loop) == (True, False)
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours, theirs, atol=1e-4)


def test_steps_are_in_proportion_to_epochs_and_a_stated_rate_keeps_the_batch(tiny_bert, tmp_path):
    rows = ((f"{text} {n}", label) for n, (text, label) in enumerate(helpers.reviews(50_000)))
    data = helpers.write_csv(tmp_path / "large.csv", [("text", "label"), *rows])
    config = configured("classify", None, {"model.name": tiny_bert, "data.train": data}, {})
    encoded, mesh = prepared(config), make_mesh(data=1)

    def resolved(devices, **stated):
        found = resolve_config(apply(config, stated), encoded, mesh, devices)
        return found.train.batch_size, found.optim.lr, found.train.steps

    h100 = hardware.named_devices("1xh100")
    batch, lr, _ = resolved(hardware.present_devices())
    once, *more = (resolved(h100, **{"train.epochs": epochs}) for epochs in (1, 3, 10))
    assert once[:2] == (4 * batch, pytest.approx(2 * lr, rel=0.05))
    assert more == [(*once[:2], 3 * once[2]), (*once[:2], 10 * once[2])]
    assert resolved(h100, **{"optim.lr": 1e-4})[:2] == (batch, 1e-4)
    assert resolved(h100, **{"train.batch_size": 8})[:2] == (8, lr)


def test_a_language_model_has_the_same_batch_and_rate_on_any_device(tmp_path):
    np.save(data := tmp_path / "ids.npy", np.arange(10**7, dtype=np.int16) % 50)
    here, there = (planned("lm", {"data.train": str(data)}, d).config for d in (None, "8xh100"))
    assert (here.train.batch_size, here.optim.lr) == (there.train.batch_size, there.optim.lr)


@pytest.mark.parametrize(
    "stated", [{"model.dropout": 0.2}, {"model.attention_dropout": 0.1}, {"train.recipe": "plain"}]
)
def test_attention_dropout_that_is_asked_for_is_kept(stated, tiny_bert):
    def kernel(settings):
        settings = settings | {"model.name": str(tiny_bert)}
        return planned("classify", settings, "1xh100").config.train.attention_kernel

    assert (kernel({}), kernel(stated)) == ("cudnn", "blockwise")


@pytest.mark.parametrize(("gpus", "deterministic"), [(1, True), (4, False)])
def test_the_update_gets_xlas_options_for_gpus(gpus, deterministic):
    step = planned("lm", {"train.deterministic": deterministic}, f"{gpus}xh100").step()
    options = dict(step.trace_update()._params["compiler_options_kvs"])
    assert options.get("xla_gpu_deterministic_ops", False) == deterministic
    assert ("optimization_level" in options) == (gpus > 1)


def test_inference_fills_a_gpu_and_takes_its_fused_kernel_despite_dropout(monkeypatch):
    config = dataclasses.replace(PRESETS["gpt2-124m"], precision="bfloat16", attention_dropout=0.1)
    model = nnx.eval_shape(lambda: Decoder(config, rngs=nnx.Rngs(0)))
    mesh, lengths = planned("lm", {"mesh.data": 1}).mesh, np.full(4000, 100)

    def sizes():
        placement, length = next(inference.batches(model, lengths, mesh))
        return len(placement) * length, *generate._limits(model, config.vocab_size, 0, None)

    assert sizes() == (1024, 64, 8192)
    for module in (inference, generate, kernel_choice):
        monkeypatch.setattr(module, "present_devices", lambda: hardware.named_devices("1xh100"))
    monkeypatch.setattr(inference, "bytes_on_a_device", lambda weights: 0)
    tokens, rows, slots = sizes()
    assert (tokens, rows) == (2**15, 256)
    assert 1e9 < slots * 12 * 2 * 768 * 2 < 20e9  # the cache's bytes
    assert kernel_choice.for_inference(model, 1).stack.blocks.config.attention_kernel == "cudnn"
    assert model.stack.blocks.attention.config == model.config
