"""`fit` on modules that are not ours, beside a loop that is written by hand."""

import itertools
import json
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import nlm_jax
from nlm_jax import NlmError
from nlm_jax.parameters import split_parameters
from nlm_jax.training.feed import Feed
from tests import helpers

ONE = {"mesh.data": 1}


def batch_at(step, rows=8):
    x = np.random.default_rng(step).normal(size=(rows, 4))
    return {"x": x, "y": np.sin(x.sum(-1, keepdims=True))}


def squared_error(module, batch, key):
    return jnp.mean((module(batch["x"]) - batch["y"]) ** 2)


def line():
    return nnx.Linear(4, 1, rngs=nnx.Rngs(0))


def stateful():
    """It has over ten entries in a list, batch statistics and a stream of random keys."""
    rngs = nnx.Rngs(0)
    first = nnx.Linear(4, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
    return nnx.Sequential(*first, *[jnp.tanh] * 7, nnx.Linear(8, 1, rngs=rngs))


def arrays(module):
    found = split_parameters(module)[1]
    return {
        n: np.asarray(jax.random.key_data(a) if n.endswith("key") else a) for n, a in found.items()
    }


def by_hand(module, optimizer, steps):
    optimizer = nnx.Optimizer(module, optimizer, wrt=nnx.Param)

    @nnx.jit
    def step(module, optimizer, batch):
        optimizer.update(module, nnx.grad(squared_error)(module, batch, None))

    for number in range(steps):
        step(module, optimizer, batch_at(number))
    return module


def test_it_gives_what_flaxs_own_loop_gives_and_leaves_the_argument_alone():
    optimizer, module = optax.sgd(0.1, momentum=0.9), stateful()
    trained = nlm_jax.fit(
        module, squared_error, batch_at, optimizer=optimizer, steps=6, settings=ONE
    )
    jax.tree.map(assert_array_equal, arrays(module), arrays(stateful()))
    expected = arrays(by_hand(stateful(), optimizer, 6))
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), arrays(trained), expected)


def test_a_stopped_run_on_an_fsdp_mesh_resumes_an_iterator_to_the_same_bits(tmp_path):
    def run(out, stop_at=None):
        def batches():
            for step in itertools.count():
                if step == stop_at:
                    os.kill(os.getpid(), signal.SIGTERM)
                yield batch_at(step)

        # Both links of the chain have a count.
        optimizer = optax.chain(optax.scale_by_adam(), optax.scale_by_schedule(lambda _: -0.01))
        settings = {"mesh.fsdp": 4, "optim.ema": 0.5}
        return nlm_jax.fit(
            stateful(),
            squared_error,
            batches(),
            optimizer=optimizer,
            steps=8,
            out=tmp_path / out,
            settings=settings,
        )

    with pytest.raises(KeyboardInterrupt, match="saved at step 4"):
        run("cut", stop_at=3)
    whole, resumed = run("whole"), run("cut")
    jax.tree.map(assert_array_equal, arrays(resumed), arrays(whole))
    assert helpers.logged(tmp_path / "cut") == helpers.logged(tmp_path / "whole")
    assert resumed.layers[0].kernel[...].addressable_shards[0].data.shape == (4, 2)


def test_a_sum_with_a_weight_is_divided_once_and_further_numbers_are_logged(tmp_path):
    def weighted(module, batch, key):
        weights, errors = batch["x"][:, :1] ** 2, (module(batch["x"]) - batch["y"]) ** 2
        return (weights * errors).sum(), weights.sum(), {"mean_y": batch["y"].mean()}

    def as_a_mean(module, batch, key):
        total, weight, _ = weighted(module, batch, key)
        return total / weight

    options = {"optimizer": optax.sgd(0.1), "steps": 4}
    settings = {"mesh.data": 2, "train.accumulate": 2, "train.log_every": 2}
    parts = nlm_jax.fit(line(), weighted, batch_at, out=tmp_path, settings=settings, **options)
    whole = nlm_jax.fit(line(), as_a_mean, batch_at, settings=ONE, **options)
    assert_allclose(parts.kernel[...], whole.kernel[...], atol=1e-6)
    expected = [np.mean([batch_at(s)["y"] for s in pair]) for pair in ((0, 1), (2, 3))]
    assert_allclose([one["mean_y"] for one in helpers.logged(tmp_path)], expected, atol=1e-6)


def test_a_list_is_repeated_whatever_its_rows_and_the_best_module_can_be_kept(tmp_path):
    seen, losses = [], iter([3, 1, 2])

    def evaluate(module):
        seen.append(np.array(module.kernel[...]))
        return {"loss": next(losses)}

    batches, settings = [batch_at(0), batch_at(1, rows=3)], {"train.keep_best": True}
    best = nlm_jax.fit(
        line(), squared_error, batches, steps=3, out=tmp_path, evaluate=evaluate, settings=settings
    )
    assert_array_equal(best.kernel[...], seen[1])
    results = json.loads((tmp_path / "results.json").read_text())
    assert (results["loss"], results["best_step"], results["steps"]) == (1, 2, 3)
    assert helpers.nlm("compare", tmp_path, "--out", tmp_path / "x.html").exit_code == 0


def test_the_moving_average_is_the_weighted_mean_of_each_steps_weights():
    def run(settings, evaluate=None):
        options = {"optimizer": optax.sgd(0.1), "steps": 4, "evaluate": evaluate}
        return nlm_jax.fit(line(), squared_error, batch_at, settings=ONE | settings, **options)

    steps = []
    run({}, lambda module: steps.append(np.array(module.kernel[...])) or {})
    expected = np.average(steps, axis=0, weights=0.8 ** np.arange(4)[::-1])
    assert_allclose(run({"optim.ema": 0.8}).kernel[...], expected, atol=1e-6)


def test_another_run_is_refused_and_the_folder_is_left_as_it_is(tmp_path, trained):
    def run(module, out=tmp_path, steps=2):
        return nlm_jax.fit(module, squared_error, batch_at, steps=steps, out=out, settings=ONE)

    first = run(line())
    before = helpers.contents(tmp_path)
    with pytest.raises(NlmError, match="has other arrays"):
        run(stateful())
    with pytest.raises(NlmError, match=r"train\.steps was 2, and is now 3"):
        run(line(), steps=3)
    with pytest.raises(NlmError, match="task was classify"):
        run(line(), out=trained)
    assert helpers.contents(tmp_path) == before
    assert_array_equal(run(line()).kernel[...], first.kernel[...])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss": lambda module, batch, key: module(batch["x"])}, r"shapes \(8, 1\)"),
        ({"batches": iter([batch_at(0)])}, "ran out after 1 steps"),
        ({"batches": batch_at(0)}, "The batches are a dict"),
        ({"batches": lambda step: {"x": ["a text"]}}, "holds texts"),
        ({"settings": {"train.accumulate": 3}}, "a multiple of that"),
        ({"settings": {"train.accumulate": 2}, "batches": [(np.ones(4), np.ones(2))]}, "4, 2 rows"),
        ({"settings": {"train.epochs": 3}}, r"no use for train\.epochs"),
        ({"settings": {"optim.lr": 1}, "optimizer": optax.sgd(1)}, r"no use for optim\.lr"),
        ({"settings": {"optim.name": "sgd", "optim.eps": 1}}, r"sgd has no use for optim\.eps"),
        ({"optimizer": optax.sgd}, "Give one of optax's"),
    ],
)
def test_a_mistake_is_named(changes, message):
    arguments = {"loss": squared_error, "batches": batch_at, "steps": 2} | changes
    with pytest.raises(NlmError, match=message):
        nlm_jax.fit(line(), **arguments)


def test_the_average_of_16_bit_weights_does_not_stall():
    module = nnx.Linear(1, 1, use_bias=False, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))

    def loss(module, target, key):
        return ((module.kernel[...] - target) ** 2).sum() / 2

    # With a rate of 1 each step lands on its target. MultiSteps is no GradientTransformation.
    options = {"optimizer": optax.MultiSteps(optax.sgd(1.0), 1), "steps": 400}
    settings = ONE | {"optim.ema": 0.999}
    trained = nlm_jax.fit(
        module, loss, lambda step: 2.0 + (step >= 200), settings=settings, **options
    )
    expected = np.average([2] * 200 + [3] * 200, weights=0.999 ** np.arange(400)[::-1])
    assert float(trained.kernel[0, 0]) == pytest.approx(expected, abs=0.02)


def test_a_loader_may_reuse_its_memory():
    reused = np.zeros(4, np.float32)
    batch, _ = Feed(lambda step: reused, 1).batch(0)
    assert not np.shares_memory(batch, reused)


def test_a_run_of_fit_is_extended_and_branched_to_the_same_bits(tmp_path):
    def run(name, steps, **more):
        settings = ONE | {"train.keep_every": 4} | more
        options = {"optimizer": optax.adam(1e-2), "out": tmp_path / name, "settings": settings}
        return arrays(nlm_jax.fit(stateful(), squared_error, batch_at, steps=steps, **options))

    whole, _ = run("whole", 24), run("extended", 12)
    for other in run("extended", 24), run("branch", 24, **{"train.branch": f"{tmp_path}/whole@4"}):
        jax.tree.map(assert_array_equal, other, whole)
    assert helpers.logged(tmp_path / "branch") == helpers.logged(tmp_path / "whole")


@pytest.mark.parametrize("kind", ["data set", "iterator", "loader"])
def test_grain_resumes_from_its_state_without_reading_again(tmp_path, kind):
    import grain

    read = []

    class Source:
        def __len__(self):
            return 10

        def __getitem__(self, index):
            read.append(index)
            return batch_at(index)

        def __repr__(self):
            return "Source"

    def run(name, steps):
        options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
        batches = grain.MapDataset.source(Source()).shuffle(seed=1)
        if kind == "loader":
            sampler = grain.samplers.IndexSampler(10, shuffle=True, seed=1)
            batches = grain.DataLoader(data_source=Source(), sampler=sampler, read_options=options)
        else:  # A data set of one epoch is gone through again.
            batches = batches.repeat(1 if kind == "data set" else None).to_iter_dataset(options)
        batches = iter(batches) if kind == "iterator" else batches
        options = {"optimizer": optax.sgd(0.1), "out": tmp_path / name, "settings": ONE}
        return arrays(nlm_jax.fit(line(), squared_error, batches, steps=steps, **options))

    whole, _ = run("whole", 25), run("parts", 17)
    last, read[:] = read[17:25], []
    jax.tree.map(assert_array_equal, run("parts", 25), whole)
    assert read == last


def test_anything_with_indices_and_a_length_is_an_iterable():
    class Indexed:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return np.array([index])

    task = Feed(Indexed(), 1)
    assert [task.batch(step)[0].item() for step in range(2, 7)] == [2, 0, 1, 2, 0]


def test_two_runs_that_differ_only_in_a_callback_do_not_share_a_program():
    def learned(target):
        def loss(module, batch, key):
            wanted = jax.pure_callback(
                lambda: np.float32(target), jax.ShapeDtypeStruct((), "float32")
            )
            return jnp.square(module.bias[...] - wanted).sum()

        options = {"optimizer": optax.sgd(0.5), "steps": 1, "settings": ONE}
        return nlm_jax.fit(line(), loss, batch_at, **options).bias[...].item()

    assert (learned(2), learned(-5)) == (2, -5)
