"""The trainer on a task of its own: fitting a line, with scripted evaluations."""

import os
import shutil
import signal
from contextlib import closing

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import nlm_jax
from nlm_jax import layers, ops
from nlm_jax.config.run import OptimConfig, TrainConfig
from nlm_jax.errors import Interrupted, TrainingError
from nlm_jax.runtime import hardware
from nlm_jax.runtime.sharding import make_mesh
from nlm_jax.training.checkpoints import Checkpoints
from nlm_jax.training.config import TrainerConfig
from nlm_jax.training.partition import Partition
from nlm_jax.training.step import State, TrainStep
from tests import helpers

SETTINGS = {
    "optim": {"lr": 0.1, "warmup_steps": 2},
    "train": {"eval_every": 2, "log_every": 3, "checkpoint_every": 5, "keep_best": True},
}


class Line:
    def __init__(self, losses=None, at_step=None):
        self.losses, self.at_step = losses, at_step or {}
        self.kernels, self.traced = {}, 0

    def batch(self, step):
        self.step = step + 1
        x = np.random.default_rng(step).normal(size=(8, 3)).astype(np.float32)
        return self.at_step.get(self.step, dict)({"x": x, "y": x.sum(-1), "weight": x[:, 0] ** 2})

    def loss(self, model, batch, key):
        self.traced += 1
        errors = model(ops.dropout(batch["x"], 0.1, key))[:, 0] - batch["y"]
        return (batch["weight"] * errors**2).sum(), batch["weight"].sum()

    def evaluate(self, model):
        self.kernels[self.step] = np.array(model.kernel[...])
        return {"loss": self.losses[self.step // 2 - 1]} if self.losses else {}


def run(task, path, devices=1, steps=20, patience=None):
    """Leave the run unfinished, so that the next call resumes from its checkpoints."""
    settings = SETTINGS | {"mesh.data": devices, "train.patience": patience}
    with nlm_jax.Run(path) as folder:
        module = nlm_jax.fit(
            layers.Dense(3, 1, rngs=nnx.Rngs(0)),
            task.loss,
            task.batch,
            steps=steps,
            evaluate=task.evaluate,
            out=folder,
            settings=settings,
        )
    folder.results.unlink()
    return module, folder.progress


def line_step(devices):
    parts = Partition.of(layers.Dense(3, 1, rngs=nnx.Rngs(0)), nnx.Param, False, TrainConfig())
    config = TrainerConfig(steps=20, optim=OptimConfig(lr=0.1, beta2=0.999))
    return TrainStep(parts, Line().loss, config, make_mesh(devices)), parts.trained


def saved_steps(path):
    return sorted(
        int(entry.name) for entry in (path / "checkpoints").iterdir() if entry.name.isdigit()
    )


def sending(cause):
    return lambda batch: os.kill(os.getpid(), cause) or batch


BEST_AT_6 = [5, 4, 1, 2, 3, 2, 2, 2, 2, 2]


def test_the_best_model_is_returned_and_kept_beside_the_latest(tmp_path):
    task = Line(BEST_AT_6)
    model, progress = run(task, tmp_path)
    np.testing.assert_array_equal(model.kernel[...], task.kernels[6])
    assert (progress.best_step, progress.step, saved_steps(tmp_path)) == (6, 20, [6, 15, 20])


def test_without_evaluation_the_last_model_is_returned(tmp_path):
    model, _ = run(Line(), tmp_path, steps=60)
    np.testing.assert_allclose(model.kernel[...], 1, atol=0.2)
    assert saved_steps(tmp_path) == [55, 60]


def test_training_stops_when_patience_runs_out_and_stays_stopped(tmp_path):
    for _ in range(2):
        _, progress = run(Line(BEST_AT_6), tmp_path, patience=3)
        assert (progress.step, progress.best_step) == (12, 6)


@pytest.mark.parametrize("cause", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_the_resumed_run_is_the_uninterrupted_one(tmp_path, cause):
    whole, resumed, usual = Line(BEST_AT_6), Line(BEST_AT_6), signal.getsignal(cause)
    run(whole, tmp_path / "whole")
    with pytest.raises(Interrupted, match="saved at step 7") as stop:
        run(Line(BEST_AT_6, {7: sending(cause)}), tmp_path / "parts")
    assert (stop.value.exit_code, signal.getsignal(cause)) == (128 + cause, usual)
    with (tmp_path / "parts/metrics.jsonl").open("a") as log:
        log.write('{"step": 9, "loss": 99}\n{"step": 12, "lo')  # as a kill would leave it

    model, _ = run(resumed, tmp_path / "parts")
    np.testing.assert_array_equal(resumed.kernels[20], whole.kernels[20])
    np.testing.assert_array_equal(model.kernel[...], whole.kernels[6])
    assert helpers.logged(tmp_path / "parts") == helpers.logged(tmp_path / "whole")
    assert (resumed.traced, saved_steps(tmp_path / "parts")) == (1, [6, 15, 20])


def test_a_signal_during_the_last_save_is_not_lost(tmp_path, monkeypatch):
    save, send = Checkpoints.save, sending(signal.SIGTERM)
    monkeypatch.setattr(Checkpoints, "save", lambda *a, **k: send(save(*a, **k)))
    with pytest.raises(Interrupted, match="saved at step 4 of 4"):
        run(Line(), tmp_path, steps=4)


def test_a_damaged_best_checkpoint_is_named_and_can_be_done_without(tmp_path):
    task = Line(BEST_AT_6)
    run(task, tmp_path)
    shutil.rmtree(tmp_path / "checkpoints/6/parameters")
    with pytest.raises(TrainingError, match="checkpoints/6 cannot be read"):
        run(Line(BEST_AT_6), tmp_path)
    shutil.rmtree(tmp_path / "checkpoints/6")
    np.testing.assert_array_equal(run(Line(BEST_AT_6), tmp_path)[0].kernel[...], task.kernels[20])


def flip_a_weight(checkpoint, kernel):
    found = [path for path, data in helpers.contents(checkpoint).items() if kernel in data]
    assert found
    for path in found:
        path.write_bytes(path.read_bytes().replace(kernel, bytes([kernel[0] ^ 1]) + kernel[1:]))


DAMAGE = {
    "a lost item": lambda place: shutil.rmtree(place / "optimizer"),
    "empty files": lambda place: [path.write_bytes(b"") for path in helpers.contents(place)],
    "half of each": lambda place: [
        path.write_bytes(data[: len(data) // 2]) for path, data in helpers.contents(place).items()
    ],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_newest_checkpoint_falls_back_to_the_one_before(tmp_path, capsys, damage):
    whole, resumed = Line(), Line()
    run(whole, tmp_path)
    log = helpers.logged(tmp_path)
    DAMAGE[damage](tmp_path / "checkpoints/20")
    run(resumed, tmp_path)
    assert "falls back to step 15" in capsys.readouterr().err
    np.testing.assert_array_equal(resumed.kernels[20], whole.kernels[20])
    assert (helpers.logged(tmp_path), saved_steps(tmp_path)) == (log, [15, 20])
    assert len(list(tmp_path.glob("checkpoints/damaged-20-*"))) == 1


def test_a_checkpoint_is_not_given_up_for_a_fault_of_the_network(tmp_path, monkeypatch):
    run(Line(), tmp_path)
    progress = Checkpoints._progress

    def flaky(self, step):
        if step == 20:
            raise ConnectionError("503")
        return progress(self, step)

    monkeypatch.setattr(Checkpoints, "_progress", flaky)
    with pytest.raises(TrainingError, match="503"):
        run(Line(), tmp_path)
    assert saved_steps(tmp_path) == [15, 20]


def test_one_changed_bit_of_a_weight_is_noticed(tmp_path):
    parameters = {"table": jnp.asarray(np.random.default_rng(0).random(2**18, np.float32))}
    with closing(Checkpoints(tmp_path, in_background=False)) as checkpoints:
        checkpoints.save(1, State(parameters, {"count": jnp.zeros(1)}, {}, {}), {}, best=False)
        flip_a_weight(tmp_path / "1", np.asarray(parameters["table"])[1000:1004].tobytes())
        with pytest.raises(TrainingError, match="cannot be read"):
            checkpoints.restore(1, State(parameters, (), {}, {}))


def test_where_no_checkpoint_can_be_read_none_is_touched(tmp_path):
    run(Line(), tmp_path)
    for step in (15, 20):
        shutil.rmtree(tmp_path / f"checkpoints/{step}/optimizer")
    before = helpers.contents(tmp_path)
    with pytest.raises(TrainingError, match="checkpoints/20 cannot be read"):
        run(Line(), tmp_path)
    assert helpers.contents(tmp_path) == before


def test_a_checkpoint_from_four_devices_resumes_on_one(tmp_path):
    whole, resumed = Line(), Line()
    run(whole, tmp_path / "whole")
    with pytest.raises(Interrupted):
        run(Line(at_step={7: sending(signal.SIGTERM)}), tmp_path / "parts", devices=4)
    run(resumed, tmp_path / "parts", devices=1)
    np.testing.assert_allclose(resumed.kernels[20], whole.kernels[20], atol=1e-5)


def test_a_non_finite_loss_stops_with_advice_and_is_never_saved(tmp_path):
    poisoned = Line(at_step={10: lambda batch: batch | {"y": batch["y"] * np.inf}})
    with pytest.raises(TrainingError, match=r"(?s)not finite at step 10.*optim\.lr"):
        run(poisoned, tmp_path)
    assert saved_steps(tmp_path) == [5]


def test_a_batch_with_no_weight_changes_nothing_to_nan(tmp_path):
    model, _ = run(Line(at_step={3: lambda b: b | {"weight": b["weight"] * 0}}), tmp_path)
    assert np.isfinite(model.kernel[...]).all()


@pytest.mark.parametrize("in_background", [False, True])
def test_a_failed_save_fails_the_run_and_leaves_the_last_checkpoint(tmp_path, in_background):
    step, parameters = line_step(1)
    state = step.initial_state(parameters)
    with pytest.raises(TrainingError, match="could not be saved"):  # noqa: SIM117
        with closing(Checkpoints(tmp_path, in_background=in_background)) as checkpoints:
            checkpoints.save(1, state, {"step": 1}, best=False)
            checkpoints.save(2, state, {"cannot be written": object()}, best=False)
    with closing(Checkpoints(tmp_path, in_background=False)) as checkpoints:
        assert checkpoints.restore_newest(state)[1] == {"step": 1}


def test_batches_are_split_over_the_mesh():
    step, _ = line_step(4)
    program = step.trace(Line().batch(0)).lower().compile()
    assert program.input_shardings[0][3]["x"].shard_shape((8, 3)) == (2, 3)
    assert "all-reduce" in program.as_text()


@pytest.mark.parametrize(
    ("flags", "precision"),
    [
        (["AuthenticAMD", "avx2"], "float32"),
        (["AuthenticAMD", "avx512_bf16"], "bfloat16"),
        (["GenuineIntel", "avx512_bf16"], "float32"),
        (["GenuineIntel", "avx512_bf16", "amx_bf16"], "bfloat16"),
    ],
)
def test_auto_precision_is_bfloat16_only_where_it_is_faster(monkeypatch, flags, precision):
    monkeypatch.setattr(hardware, "_cpu_flags", lambda: flags)
    assert hardware.fastest_precision() == precision
