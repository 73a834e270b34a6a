"""Two real processes on this machine, as two hosts."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests import helpers

pytestmark = pytest.mark.slow
SETTINGS = helpers.SMALL | {"optim.lr": 1e-3, "train.steps": 60, "train.batch_size": 16}
SETTINGS |= {"train.log_every": 1, "train.eval_every": 60, "train.checkpoint_every": 10}
SETTINGS |= {"tokenizer.name": "character", "decode.max_new_tokens": 4, "mesh.data": "auto"}
MAIN = """
from nlm_jax import cli
from nlm_jax.runtime import hosts
hosts.PATIENCE = 10
cli.main()
"""


@contextmanager
def two_hosts(arguments, prelude=""):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    shared = {"NLM_HOSTS": "2", "NLM_COORDINATOR": address, "JAX_NUM_CPU_DEVICES": "2"}
    command = [sys.executable, "-c", prelude + MAIN, *arguments, "--set=mesh.fsdp=2", "--json"]
    with ExitStack() as stack:
        processes = []
        for host in "01":
            environment = os.environ | shared | {"NLM_HOST": host}
            processes.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE))
            stack.callback(stack.enter_context(processes[-1]).kill)
        yield processes


def wait_for_step(step, run, processes):
    log, deadline = run / "metrics.jsonl", time.monotonic() + 300
    while not (log.exists() and log.read_text().count("\n") >= step):
        assert [process.poll() for process in processes] == [None, None]
        assert time.monotonic() < deadline, "the hosts hang"
        time.sleep(0.005)


def losses(run):
    return [line.get("loss") or line["eval_loss"] for line in helpers.logged(run)]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The arguments of a run, and its folder from one device."""
    folder = tmp_path_factory.mktemp("alone")
    data = helpers.write_csv(folder / "pairs.csv", [(t, t[::-1]) for t, _ in helpers.reviews(64)])
    arguments = ["train", "translate", "--data", data, *helpers.as_flags(SETTINGS)]
    assert helpers.nlm(*arguments, "--out", folder / "run", "--set=mesh.data=1").exit_code == 0
    return arguments, folder / "run"


def test_two_hosts_stop_together_on_ones_signal_and_end_as_one_device_does(alone, tmp_path):
    arguments, expected = [*alone[0], "--out", tmp_path], alone[1]
    with two_hosts(arguments) as processes:
        wait_for_step(3, tmp_path, processes)
        processes[1].send_signal(signal.SIGTERM)
        assert [process.wait(300) for process in processes] == [143, 143]
    saved = max(int(path.name) for path in (tmp_path / "checkpoints").glob("[0-9]*"))
    assert saved == helpers.logged(tmp_path)[-1]["step"] < 60

    with two_hosts(arguments) as processes:
        printed = [process.communicate(timeout=300)[0] for process in processes]
        assert [process.returncode for process in processes] == [0, 0]
    assert_allclose(losses(tmp_path), losses(expected), atol=1e-4, rtol=0)
    results = [[line for line in lines.splitlines() if line[:1] == b"{"] for lines in printed]
    assert [len(lines) for lines in results] == [1, 0]
    assert json.loads(results[0][0])["chrf"] == helpers.logged(expected)[-1]["eval_chrf"]
    name = "model.decoder.layers.0.fc1.weight"
    ours, theirs = (helpers.saved_weights(run)[name] for run in (tmp_path, expected))
    assert np.abs(ours - theirs).max() < 1e-4


def test_when_a_host_is_killed_the_other_fails_and_other_devices_resume(alone, tmp_path):
    arguments = [*alone[0], "--out", tmp_path]
    with two_hosts(arguments) as processes:
        wait_for_step(25, tmp_path, processes)
        processes[1].kill()
        assert processes[0].wait(300) != 0
    resumed = helpers.nlm(*arguments, "--set=mesh.data=1")
    assert (resumed.exit_code, "Resuming from step" in resumed.stderr) == (0, True)
    assert_allclose(losses(tmp_path), losses(alone[1]), atol=1e-4, rtol=0)


LATE = """
import os, time
from nlm_jax.api import train
prepare = train.prepared
train.prepared = lambda *given: time.sleep(35 * (os.environ["NLM_HOST"] == "0")) or prepare(*given)
"""


def test_a_host_waits_for_the_first_to_prepare_its_data(tmp_path):
    (tmp_path / "story.txt").write_text(helpers.story(60))
    flags = helpers.as_flags(SETTINGS | {"train.steps": 2, "data.eval_share": 0})
    arguments = ["train", "lm", "--data", tmp_path / "story.txt", "--out", tmp_path / "run", *flags]
    with two_hosts(arguments, LATE) as processes:
        assert [process.wait(400) for process in processes] == [0, 0]
    assert len(losses(tmp_path / "run")) == 2


OWN_BATCHES = """
import os, sys, numpy as np, nlm_jax
from flax import nnx
from nlm_jax.runtime import hosts
hosts.join()
batch, module = np.full((4, 2), float(os.environ["NLM_HOST"])), nnx.Linear(2, 2, rngs=nnx.Rngs(0))
try:
    nlm_jax.fit(module, lambda m, x, key: m(x).sum(), [batch], steps=2, out=sys.argv[1])
except nlm_jax.NlmError as error:
    print(error)
sys.exit()
"""


def test_hosts_that_give_fit_different_batches_are_refused(tmp_path):
    with two_hosts([tmp_path], OWN_BATCHES) as processes:
        assert all(b"different batches" in p.communicate(timeout=300)[0] for p in processes)
