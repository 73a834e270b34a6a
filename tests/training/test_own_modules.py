"""`fit` with modules, batches and folders that it did not make."""

import shutil
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_array_equal

import nlm_jax
from nlm_jax import NlmError, ops
from tests import helpers

ONE_DEVICE = {"mesh.data": 1}
IDS = np.arange(32).reshape(4, 8) % 10


class Own(nnx.Module):
    def __init__(self, **metadata):
        draw = np.random.RandomState(0).normal
        self.embed = nnx.Embed(10, 8, rngs=nnx.Rngs(0))
        self.w1 = nnx.Param(jnp.asarray(draw(size=(8, 16)), float), **metadata)
        self.w2 = nnx.Param(jnp.asarray(draw(size=(16, 8)), float))
        self.b1 = nnx.Param(jnp.zeros(16))

    def __call__(self, ids):
        x = ops.embed(self.embed.embedding[...], ids)
        return self.embed.attend(jnp.tanh(x @ self.w1[...] + self.b1[...]) @ self.w2[...])


def loss(module, batch, key):
    return ops.cross_entropy(module(batch["ids"]), batch["ids"]).mean()


def fit(module=None, batches=({"ids": IDS},), steps=2, settings=ONE_DEVICE, **options):
    return nlm_jax.fit(module or Own(), loss, batches, steps=steps, settings=settings, **options)


def test_muon_takes_hidden_matrices_whatever_their_names(capsys):
    settings = ONE_DEVICE | {"optim.name": "muon", "optim.schedule": "constant"}
    update = fit(steps=1, settings=settings | {"optim.weight_decay": 0}).w1[...] - Own().w1[...]
    assert np.linalg.cond(update) < 2
    assert "Muon updates w1, w2. Adam updates b1, embed.embedding." in capsys.readouterr().err


def test_flaxs_annotations_are_followed_and_unknown_axes_are_refused():
    mesh = {"mesh.data": 1, "mesh.fsdp": 2, "mesh.tensor": 2}
    trained = fit(Own(out_sharding=("fsdp", "model"), eager_sharding=False), settings=mesh)
    assert trained.w1[...].sharding.spec == jax.P("fsdp", "tensor")
    with pytest.raises(NlmError, match="the axis 'embed'"):
        fit(Own(axes=("embed", "mlp")), settings=mesh)


def test_an_id_outside_the_vocabulary_is_named():
    with pytest.raises(
        NlmError, match=r"step 2. batch\['ids'\] holds 10, and the vocabulary has 10"
    ):
        fit(batches=[{"ids": IDS}, {"ids": IDS + 1}], steps=4)


def test_a_finished_run_keeps_its_weights_without_its_checkpoints(tmp_path):
    expected, log = fit(out=tmp_path), helpers.logged(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    assert_array_equal(fit(batches=[{"ids": IDS * 0}], out=tmp_path).w1[...], expected.w1[...])
    assert helpers.logged(tmp_path) == log
    with pytest.raises(NlmError, match="Call fit again"):
        nlm_jax.load(tmp_path)
    (tmp_path / "results.json").unlink()
    anew = fit(batches=[{"ids": IDS * 0}], out=tmp_path)
    assert_array_equal(fit(out=tmp_path).w1[...], anew.w1[...])


@pytest.mark.slow
def test_grains_packing_resumes_exactly_after_any_step(tmp_path):
    import grain

    def batches():
        documents = [{"ids": np.arange(n, 2 * n + 3) % 10} for n in range(1, 30)]
        rows = grain.experimental.ConcatThenSplitIterDataset(
            grain.MapDataset.source(documents), length_struct={"ids": 8}
        )
        return rows.map(lambda row: {"ids": row["ids"][None]})

    def stop(_):
        signal.raise_signal(signal.SIGTERM)

    options = {"steps": 14, "settings": ONE_DEVICE | {"train.log_every": 1}}
    fit(batches=batches(), out=tmp_path / "whole", **options)
    for _ in range(6):
        with pytest.raises(KeyboardInterrupt):
            fit(batches=batches(), out=tmp_path / "stopped", trackers=[stop], **options)
    fit(batches=batches(), out=tmp_path / "stopped", **options)
    assert helpers.logged(tmp_path / "stopped") == helpers.logged(tmp_path / "whole")
