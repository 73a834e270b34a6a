"""Runs that take a fused kernel, and the two guards against a wrong one, on a pretend H100."""

import dataclasses
import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import nlm_jax
from nlm_jax import checks
from nlm_jax.files import read_json
from nlm_jax.kernels import cudnn
from nlm_jax.layers import kernel_trials
from nlm_jax.models import Decoder
from tests import helpers, pretend_gpu

BRIEF = helpers.SMALL | {"train.steps": 3, "train.log_every": 1, "train.precision": "bfloat16"}
BRIEF |= {"train.batch_size": 12, "tokenizer.name": "word", "optim.name": "adamw"}
IDS = np.random.default_rng(0).integers(1, 12, (4, 16))


@pytest.fixture
def cudnn_calls():
    with pretend_gpu.as_h100s() as calls:
        yield calls


@pytest.fixture
def trusted_cudnn(cudnn_calls, monkeypatch):
    """Give the calls of a run alone, without those of the kernel's trials."""
    monkeypatch.setattr(kernel_trials, "fault_in", lambda trial: None)
    return cudnn_calls


def write_data(task, folder):
    texts = [text for text, _ in helpers.reviews(60)]
    if task == "choose":
        records = [
            {"prompt": t, "choices": ["is", "was a", "it"][n % 2 :], "label": 1}
            for n, t in enumerate(texts)
        ]
    elif task in ("translate", "embed"):
        records = [{"source": t, "target": " ".join(t.split()[::-2])} for t in texts]
    else:
        records = [{"text": text} for text in texts]
    (path := folder / "data.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in records))
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "model", "more"),
    [
        ("lm", "llama-tiny", {"model.key_value_heads": 1, "mesh.data": 2}),
        ("translate", "transformer-tiny", {"decode.max_new_tokens": 2}),
        ("mlm", "bert-tiny", {}),
        ("choose", "bert-tiny", {"train.recipe": "plain"}),
        ("embed", "bert-tiny", {}),
    ],
)
def test_packed_rows_train_without_a_mask_to_the_plain_kernels_losses(
    task, model, more, trusted_cudnn, tmp_path
):
    def losses(kernel):
        settings = BRIEF | more | {"train.attention_kernel": kernel, "data.eval_share": 0}
        nlm_jax.train(task, model=model, data=data, out=tmp_path / str(kernel), settings=settings)
        lines = helpers.logged(tmp_path / str(kernel))
        return [line[key] for line in lines for key in ("loss", "gradient_norm")]

    data = write_data(task, tmp_path)
    fused = losses(None)
    assert set(trusted_cudnn) == {"offsets"}
    assert fused == pytest.approx(losses("blockwise"), rel=0.03)


def test_a_published_encoder_is_fused_and_predicts_as_on_a_cpu(
    tiny_bert, reviews, tmp_path, capsys
):
    texts = [text for text, _ in helpers.reviews(100)] + ["a"] * 100
    with pretend_gpu.as_h100s() as calls:
        helpers.train(tiny_bert, reviews, tmp_path, {"train.precision": None, "train.steps": 20})
        calls.clear()
        fused = nlm_jax.load(tmp_path, precision="bfloat16").embed(texts)
    stored = read_json(tmp_path / "config.json")
    assert (stored["train"]["attention_kernel"], stored["model"]["attention_dropout"]) == (
        "cudnn",
        0,
    )
    assert "Attention: cudnn. Attention dropout is off" in capsys.readouterr().err
    assert set(calls) == {"offsets"}
    np.testing.assert_allclose(fused, nlm_jax.load(tmp_path).embed(texts), atol=0.05)
    assert nlm_jax.load(tmp_path).encoder.config.attention_dropout == 0.1


def fitted(module, segments=None, **settings):
    def loss(module, ids, key):
        return nlm_jax.ops.cross_entropy(module(ids, segments, key=key), ids).mean()

    return nlm_jax.fit(module, loss, [IDS], steps=1, settings={"mesh.data": 1} | settings)


def decoder(**changes):
    config = dataclasses.replace(helpers.SHAPES["llama"], width=32, **changes)
    return helpers.randomised(lambda rngs: Decoder(config, rngs=rngs))


def test_fit_takes_the_fused_kernel_or_says_why_not(trusted_cudnn, capsys):
    module = decoder(attention_dropout=0.1)
    fitted(module)
    assert "model.attention_dropout=0" in capsys.readouterr().err and not trusted_cudnn

    trained = fitted(module, **{"model.attention_dropout": 0})
    assert "Attention: cudnn." in capsys.readouterr().err
    assert set(trusted_cudnn) == {"lengths"}  # Rows that have no segments need no mask.
    assert nnx.graphdef(trained) == nnx.graphdef(module)


def test_fit_widens_a_decoder_that_was_loaded_in_bfloat16():
    module = nlm_jax.load(helpers.RELEASED / "format-2/decoder", precision="bfloat16").module
    trained = fitted(module, **{"optim.lr": 1e-5})
    before, after = (
        np.asarray(m.stack.blocks.feed_forward.up.kernel[...]) for m in (module, trained)
    )
    assert (before != after).all()


def test_masks_are_scored_in_rows_of_more_texts_than_offsets_have_room_for(trusted_cudnn, tmp_path):
    lines = (json.dumps({"text": text.split()[0]}) for text, _ in helpers.reviews(300))
    (data := tmp_path / "words.jsonl").write_text("\n".join(lines))
    settings = BRIEF | {"model.layers": 2, "data.eval_share": 0.5}
    model = nlm_jax.train("mlm", data=data, out=tmp_path / "run", settings=settings)
    assert "mask" in trusted_cudnn
    assert helpers.logged(tmp_path / "run")[-1]["eval_loss"] == pytest.approx(
        model.results["loss"], 0.02
    )


def seeing_the_future(attend):
    return lambda q, k, v, mask, **more: attend(q, k, v, mask._replace(causal=False), **more)


def with_a_wrong_gradient(attend):
    def wrong(q, k, v, mask, **more):
        return attend(q, 2 * k - jax.lax.stop_gradient(k), v, mask, **more)

    return wrong


def raising(attend):
    def wrong(*_, **__):
        raise RuntimeError("no execution plan")

    return wrong


def with_nan(attend):
    return lambda *arguments, **more: attend(*arguments, **more).at[:, -1].set(jnp.nan)


@pytest.mark.parametrize(
    ("way", "fault", "next_kernel", "said"),
    [
        ("by_lengths", seeing_the_future, "blockwise", "differs from the plain op"),
        ("by_lengths", with_nan, "blockwise", "differs from the plain op"),
        ("by_mask", with_a_wrong_gradient, "blockwise", "differs from the plain op"),
        ("by_offsets", raising, "cudnn-masked", "no execution plan"),
    ],
)
def test_a_planted_fault_is_caught_at_first_use_and_by_the_check(
    way, fault, next_kernel, said, cudnn_calls, monkeypatch, capsys
):
    def trained(**settings):
        module = decoder(most_texts=2 if way == "by_offsets" else None)
        segments = None if way == "by_lengths" else np.tile(1 + np.arange(16) // 9, (4, 1))
        return fitted(module, segments, **settings).embeddings.tokens[...]

    monkeypatch.setattr(cudnn, way, fault(getattr(cudnn, way)))
    found = trained(**{"optim.name": "sgd"})
    assert said in capsys.readouterr().err
    expected = trained(**{"optim.name": "sgd", "train.attention_kernel": next_kernel})
    np.testing.assert_allclose(found, expected, atol=1e-6)

    def only_causal_cudnn(devices, every=checks.checks_for):
        wanted = (c for c in every(devices) if c.name == "cudnn attention")
        return (c for c in wanted if c.case.startswith("causal mask") and c.case.endswith("64"))

    monkeypatch.setattr(checks, "checks_for", only_causal_cudnn)
    result = helpers.nlm("check")
    assert (result.exit_code, result.stdout.count("FAILED"), result.stdout.count("ok ")) == (
        1,
        1,
        2,
    )


@pytest.mark.slow
def test_the_check_passes_with_a_sound_kernel_and_tries_each_way_of_calling_it(cudnn_calls):
    result = helpers.nlm("check", "--json")
    rows = helpers.json_lines(result.stdout)
    assert ([row for row in rows if not row["passed"]], result.exit_code) == ([], 0)
    assert set(cudnn_calls) == {"lengths", "offsets", "mask"}
    kinds = {"cudnn attention", "training step", "resume", "cached decoding", "step on a mesh"}
    assert kinds <= {row["check"] for row in rows}


@pytest.mark.slow
@pytest.mark.peer
def test_every_side_of_the_small_benchmark_does_the_same_work(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # Compiling for a CPU would take minutes.
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    command = [sys.executable, "-m", "experiments.benchmarks.accelerator", "--small"]
    subprocess.run([*command, "--out", tmp_path / "result.json"], check=True)
    cases = read_json(tmp_path / "result.json")["cases"]
    assert len(cases) == 6
    for name, case in cases.items():
        ours, trainer, tuned = (side["sample"] for side in case["sides"].values())
        assert all(side["tokens_per_second"] > 0 for side in case["sides"].values())
        if name == "decode":
            assert ours == trainer == tuned
        else:  # The Trainer's mean over micro-batches counts a token more in each row.
            tolerance = 1e-4 if "predict" in name else 0.02
            assert tuned == pytest.approx(ours, rel=tolerance)
            assert trainer == pytest.approx(ours, rel=0.08 if name == "gpt2" else tolerance)
