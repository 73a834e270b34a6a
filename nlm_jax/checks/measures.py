"""How far this machine's kernels, training steps and decoding are from plain ways to the same."""

import math
import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array

from nlm_jax import ops
from nlm_jax.config.architecture import Precision
from nlm_jax.config.presets import PRESETS
from nlm_jax.kernels import chunked_loss
from nlm_jax.layers.kernel_choice import for_inference
from nlm_jax.layers.stack import configured
from nlm_jax.models import Decoder, EncoderDecoder, next_token_loss
from nlm_jax.ops.losses import vocabulary_loss
from nlm_jax.parameters import Parameters, join_parameters, split_parameters
from nlm_jax.training import muon
from nlm_jax.training.fit import fit

VOCABULARY = 8191  # which is no whole number of tiles
SIZES: dict[str, Any] = {"vocab_size": 250, "layers": 2, "width": 64, "heads": 2, "dropout": 0.0}
# A smooth activation keeps rounding from switching units on and off.
SIZES |= {"feed_forward_width": 96, "activation": "silu", "most_texts": 2}
DECODER = replace(PRESETS["llama-tiny"], key_value_heads=1, **SIZES)
MODELS = {
    "decoder": (Decoder, DECODER),
    "encoder-decoder": (EncoderDecoder, replace(PRESETS["transformer-tiny"], **SIZES)),
    "experts": (Decoder, replace(DECODER, experts=4, balancing_weight=0.0)),
}
# Rounding would change the choice of experts.
STEPS = ("experts", "float32"), ("decoder", "bfloat16"), ("encoder-decoder", "bfloat16")
LENGTH = 48
ONE_DEVICE = {"data": 1}


def relative_error(found: Any, expected: Any) -> float:
    """Return the norm of the difference between two trees, as a share of the second one's."""
    ours, true = (
        np.concatenate([np.asarray(a, np.float64).ravel() for a in jax.tree.leaves(tree)])
        for tree in (found, expected)
    )
    return float(np.linalg.norm(ours - true) / np.linalg.norm(true))


def _largest_of(found: Any, expected: Any) -> float:
    """Return the largest relative error of several results, whose sizes may differ widely."""
    return float(np.max([relative_error(*pair) for pair in zip(found, expected, strict=True)]))


def _normal(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    draws = np.random.default_rng(0)
    return [draws.standard_normal(shape, np.float32) for shape in shapes]


def matmul_error(precision: Precision) -> float:
    x, kernel, direction = _normal((200, 264), (264, 136), (200, 136))

    @jax.jit
    def with_gradients(x: Array, kernel: Array, direction: Array) -> list[Array]:
        y, backward = jax.vjp(lambda *both: ops.linear(*both, precision=precision), x, kernel)
        return [y, *backward(direction.astype(y.dtype))]

    expected = x @ kernel, direction @ kernel.T, x.T @ direction
    return _largest_of(with_gradients(x, kernel, direction), expected)


def loss_error(precision: Precision) -> float:
    """Compare the chunked loss with that of all the logits, for enough tokens to make chunks."""
    length = 2 * chunked_loss.logits_at_once(jax.default_backend()) // VOCABULARY // 8 + 1
    x, table = _normal((8, length, 16), (VOCABULARY, 16))
    labels = np.random.default_rng(0).integers(VOCABULARY, size=(8, length))
    weights = (labels % 5 != 0).astype(np.float32)

    def chunked(x: Array, table: Array, labels: Array, weights: Array) -> Array:
        return vocabulary_loss(x, table, labels, weights, smoothing=0.1, precision=precision)

    def plain(x: Array, table: Array, labels: Array, weights: Array) -> Array:
        logits = jnp.matmul(x, table.T, precision="highest")
        return (ops.cross_entropy(logits, labels, smoothing=0.1) * weights).sum()

    found, expected = (
        jax.tree.leaves(jax.jit(jax.value_and_grad(loss, (0, 1)))(x / 4, table, labels, weights))
        for loss in (chunked, plain)
    )
    return _largest_of(found, expected)


def muon_error(precision: Precision) -> float:
    """Compare the iterations with what their polynomial does to each singular value."""
    (x,) = _normal((3, 96, 40))
    x /= np.linalg.norm(x, axis=(1, 2), keepdims=True)
    left, values, right = np.linalg.svd(x, full_matrices=False)
    a, b, c = muon.COEFFICIENTS
    for _ in range(muon.ITERATIONS):
        values = a * values + b * values**3 + c * values**5
    found = jax.jit(muon.newton_schulz, static_argnums=1)(x.astype(precision), precision)
    return relative_error(found, left * values[:, None] @ right)


KERNELS: dict[str, Callable[[Any], float]] = {
    "matmul": matmul_error,
    "chunked loss": loss_error,
    "Muon's iterations": muon_error,
}


def step_error(name: str, precision: str, mesh: dict[str, int]) -> float:
    """Compare the trainer's gradients with those of the plain ops in float32 on the CPU."""
    settings = {"train.precision": precision, "mesh": mesh}
    model = _random(name)
    batch = _batch(name, rows=_rows(mesh))
    trained = fit(
        model, next_token_loss, [batch], steps=1, optimizer=optax.sgd(1.0), settings=settings
    )
    graph, parameters = split_parameters(model)

    def plain_loss(parameters: Parameters) -> Array:
        logits = join_parameters(graph, parameters)(**batch["inputs"])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
        return losses.mean(where=batch["inputs"]["segments"] != 0)

    gradients = jax.jit(jax.grad(plain_loss))(jax.device_put(parameters, jax.devices("cpu")[0]))
    return relative_error(_change(trained, model), gradients)


def cache_error(precision: str) -> float:
    """Compare the logits after a padded prefill and some steps with those of one whole pass."""
    ids = _batch("decoder", rows=3)["targets"]
    prompt = LENGTH - 3
    segments: Any = (np.arange(LENGTH) >= np.array([[0], [7], [30]])).astype(np.int32)

    @nnx.jit
    def decoded(model: Decoder) -> Array:
        _, cache, _ = model.start(ids[:, :prompt], segments[:, :prompt], room=4)
        found = []
        for tokens in ids[:, prompt - 1 :].T:
            logits, cache = model.step(jnp.asarray(tokens), cache)
            found.append(logits)
        return jnp.stack(found, axis=1)

    graph, parameters = split_parameters(model := _random("decoder"))
    whole = jax.jit(lambda parameters: join_parameters(graph, parameters)(ids, segments))
    expected = whole(jax.device_put(parameters, jax.devices("cpu")[0]))[:, prompt - 1 :]
    served = for_inference(configured(model, precision=precision), most_texts=1)
    return relative_error(decoded(served), expected)


def resume_error() -> float:
    """Compare a run that is resumed halfway with the one that was not."""
    settings = {"train.checkpoint_every": 2, "train.deterministic": True, "mesh.data": 1}
    model = configured(_random("decoder"), dropout=0.1)
    with TemporaryDirectory() as out:
        run = partial(fit, model, next_token_loss, [_batch("decoder", rows=4)], steps=4, out=out)
        whole = run(settings=settings)
        Path(out, "results.json").unlink()
        shutil.rmtree(Path(out, "checkpoints", "4"))
        return relative_error(_change(run(settings=settings), model), _change(whole, model))


def sharded_muon_error(mesh: dict[str, int]) -> float:
    """Compare a step of Muon on a mesh with the same step on one device."""
    model = _random("decoder")
    batch = _batch("decoder", rows=_rows(mesh))
    # Float32 and a large epsilon keep the optimizer from magnifying what is only rounding.
    settings = {"optim.name": "muon", "optim.eps": 1.0, "train.precision": "float32"}
    run = partial(fit, model, next_token_loss, [batch], steps=1)
    found, expected = (
        _change(run(settings=settings | {"mesh": each}), model) for each in (mesh, ONE_DEVICE)
    )
    return relative_error(found, expected)


def _rows(mesh: dict[str, int]) -> int:
    return 4 * math.prod(mesh.values())


def _change(trained: nnx.Module, model: nnx.Module) -> Parameters:
    before, after = (jax.device_get(split_parameters(some)[1]) for some in (model, trained))
    return {name: before[name] - after[name] for name in before}


def _random(name: str) -> Any:
    """Make a model whose weights are large enough for attention to matter."""
    kind, config = MODELS[name]
    graph, shapes = split_parameters(nnx.eval_shape(lambda: kind(config, rngs=nnx.Rngs(0))))
    draws = np.random.default_rng(0)
    values = {n: draws.normal(n.endswith("scale"), 0.1, a.shape) for n, a in shapes.items()}
    return join_parameters(graph, {n: jnp.asarray(a.astype(np.float32)) for n, a in values.items()})


def _batch(name: str, rows: int) -> dict[str, Any]:
    """Make rows that each hold two texts, and then some padding."""
    ids, targets, sources = np.random.default_rng(0).integers(250, size=(3, rows, LENGTH))
    places = np.arange(LENGTH)
    first = 5 + np.arange(rows)[:, None] * 7 % 30
    segments = np.where(places < first, 1, 2) * (places < LENGTH - 4)
    inputs = {"ids": ids, "segments": segments}
    if MODELS[name][0] is EncoderDecoder:
        inputs |= {"source_ids": sources, "source_segments": segments}
    return {"inputs": inputs, "targets": targets}
