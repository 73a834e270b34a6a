"""Planning, tracking, sweeping and comparing runs."""

import json
import statistics
import struct
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

from nlm_jax.errors import TrainingError
from nlm_jax.runtime import hardware
from tests import helpers
from tests.helpers import planned

LLAMA = {"model.name": "llama-3.3-70b", "mesh.fsdp": 32, "mesh.tensor": 2}
LLAMA |= {"optim.name": "adamw"}


@pytest.mark.slow
def test_a_plan_for_seventy_billion_parameters_allocates_none():
    code = (
        "import atexit, resource, sys; from nlm_jax.cli import main\n"
        "atexit.register(lambda: print(open('/proc/self/status').read(), file=sys.stderr)); main()"
    )
    command = ["plan", "lm", "--devices", "64xH100", "--json", *helpers.as_flags(LLAMA)]
    result = subprocess.run([sys.executable, "-c", code, *command], capture_output=True, text=True)
    plan = json.loads(result.stdout)
    assert int(result.stderr.partition("VmHWM:")[2].split()[0]) < 2**20  # kB
    assert plan["parameters"] == 70_553_706_496
    assert plan["memory_per_device"]["optimizer"] == pytest.approx(8 * 70.55e9 / 64, rel=0.01)
    assert plan["flops_per_step"] == pytest.approx(6 * 70.55e9 * 32 * 1024, rel=0.03)
    assert plan["sharding"]["stack.blocks.feed_forward.up.kernel"]["shard"] == [80, 256, 14_336]


def test_its_step_lowers_for_sixty_four_devices_in_a_size_that_depth_does_not_change():
    def program(layers):
        plan = planned(
            "lm", LLAMA | {"model.layers": layers, "train.rematerialize": True}, "64xtpu-v5p"
        )
        return plan.step().trace(plan.batch).lower(lowering_platforms=("tpu",)).as_text()

    deep = program(80)
    assert "mhlo.num_partitions = 64" in deep
    assert deep.count("\n") == program(4).count("\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("lm", {"model.name": "llama-tiny"}),
        ("lm", {"model.name": "llama-tiny", "train.rematerialize": True}),
        ("lm", {"model.name": "gpt2-124m", "model.layers": 4, "mesh.fsdp": 2, "mesh.tensor": 2}),
        ("classify", {"model.name": "bert-mini", "mesh.fsdp": 4, "train.accumulate": 2}),
        ("translate", {"model.name": "transformer-tiny"}),
    ],
)
def test_the_memory_estimate_is_within_a_quarter_of_xlas_own(task, settings):
    common = {"data.max_length": 128, "train.batch_size": 16, "train.precision": "float32"}
    plan = planned(task, common | {"mesh.data": 1} | settings)
    estimate = plan.summary()["memory_per_device"]

    step = plan.on(jax.devices()).step()
    xla = step.trace(plan.batch).lower().compile().memory_analysis()
    # The parameters and the gradients' buffers are arguments. The moments are twice the former.
    total = 2 * xla.argument_size_in_bytes + xla.temp_size_in_bytes
    assert estimate["total"] == pytest.approx(total, rel=0.25)


def test_data_parallelism_in_bfloat16_only_sums_gradients():
    settings = {"model.name": "nanogpt", "model.layers": 1, "train.precision": "bfloat16"}
    plan = planned("lm", settings | {"mesh.data": 2}).on(jax.devices())
    program = plan.step().trace(plan.batch).lower().compile().as_text()
    assert ("all-reduce" in program, "all-gather" in program) == (True, False)


def test_a_plan_with_data_has_the_settings_that_training_resolves(tiny_bert, reviews, trained):
    arguments = ["plan", "classify", "--model", tiny_bert, "--data", reviews]
    plan = json.loads(helpers.nlm(*arguments, *helpers.as_flags(helpers.QUICK), "--json").stdout)
    stored = json.loads((trained / "config.json").read_text())
    assert {f"train.{k}": v for k, v in stored["train"].items()}.items() <= plan["config"].items()
    saved, pooling_layer = helpers.saved_weights(trained), "bert.encoder.layer.2."
    assert plan["parameters"] == sum(w.size for n, w in saved.items() if pooling_layer not in n)
    assert stored["versions"]["jax"] == jax.__version__
    words = helpers.nlm(*arguments, "--devices=2xl4", "--set=mesh.tensor=2").stdout
    (tokens,) = (line for line in words.splitlines() if "embeddings.tokens" in line)
    assert (
        tokens.endswith("tensor") and "does not divide" in words and "fits in JAX's 18 GB" in words
    )


def test_running_out_of_memory_gives_advice():
    with pytest.raises(TrainingError, match=r"ran out of memory.*\n.*train\.accumulate"):  # noqa: SIM117
        with hardware.advice_on_memory():
            jnp.zeros((2**24, 2**24)).block_until_ready()


def scalars_in(folder):
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    (path,) = folder.glob("events.out.tfevents.*")
    rest = path.read_bytes()
    while rest:  # each record is a length, its checksum, an event, and its checksum
        (size,) = struct.unpack("<Q", rest[:8])
        for start, end in ((0, 8), (12, 12 + size)):
            assert struct.unpack_from("<I", rest, end) == (masked_crc32c(rest[start:end]),)
        event, rest = Event.FromString(rest[12 : 12 + size]), rest[16 + size :]
        yield from ((event.step, value.tag, value.simple_value) for value in event.summary.value)


def test_trackers_and_tensorboard_get_the_log_with_speeds(tiny_bert, reviews, tmp_path):
    lines, settings = [], {"train.steps": 12, "train.profile": True}
    results = helpers.train(tiny_bert, reviews, tmp_path, settings, trackers=[lines.append]).results
    logged = helpers.logged(tmp_path)
    assert [
        {key: line[key] for key in own} for line, own in zip(lines, logged, strict=True)
    ] == logged
    expected = {(line["step"], k): v for line in lines for k, v in line.items() if k != "step"}
    found = {(step, tag): value for step, tag, value in scalars_in(tmp_path / "tensorboard")}
    assert found == pytest.approx(expected)
    words = statistics.mean(len(text.split()) for text, _ in helpers.reviews(200))
    for speeds in (lines[0], results):
        ratio = speeds["tokens_per_second"] / speeds["examples_per_second"]
        assert (ratio, speeds["mfu"] > 0) == (pytest.approx(words + 2, rel=0.05), True)
    assert list(tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb"))


@pytest.mark.slow
def test_a_sweep_resumes_and_ends_in_means_that_compare_tells_apart(tiny_bert, reviews, tmp_path):
    (file := tmp_path / "rates.toml").write_text(
        f"task = 'classify'\nmodel.name = '{tiny_bert}'\ndata.train = '{reviews}'\n"
        "train.steps = 4\ntrain.eval_every = 4\nmesh.data = 1\n"
        "[sweep]\noptim.lr = [1e-3, 1e30]\ntrain.seed = [0, 1]\n"
    )
    command, out = ["sweep", file, "--out", tmp_path / "runs"], tmp_path / "runs"
    good, bad = helpers.json_lines(helpers.nlm(*command, "--json").stdout)
    runs = sorted(out.glob("optim.lr=0.001,*"))
    losses = [json.loads((run / "results.json").read_text())["loss"] for run in runs]
    assert good["metrics"]["loss"] == pytest.approx(
        {"mean": sum(losses) / 2, "deviation": abs(losses[0] - losses[1]) / 2**0.5}
    )
    assert (good["settings"], bad["runs"], bad["diverged"]) == ({"optim.lr": 1e-3}, 0, 2)

    file.write_text(file.read_text().replace(", 1e30", ""))
    before, again = helpers.contents(runs[0]), helpers.nlm(*command)
    assert again.stderr.count("has finished already") == 2 and "±" in again.stdout
    assert helpers.contents(runs[0]) == before
    assert "nlm sweep" in helpers.nlm("train", file).stderr

    rows = helpers.nlm("compare", *runs, "--out", tmp_path / "page.html", "--json").stdout
    assert helpers.nlm("compare", out, "--out", tmp_path / "all.html").stdout.count("\n") == 5
    assert [(row["settings"], row["results"]["loss"]) for row in helpers.json_lines(rows)] == [
        ({"train.seed": seed}, loss) for seed, loss in enumerate(losses)
    ]
    assert (tmp_path / "page.html").read_text().count("<svg") == 3
    (runs[1] / "results.json").unlink()
    warned = helpers.nlm("compare", *runs, "--out", tmp_path / "page.html").stderr
    assert "seed=1 is unfinished, with no results yet. It logged step 4." in warned
