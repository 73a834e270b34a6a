"""Runs under gs://, on a stand-in that keeps each bucket in a local folder."""

import re
import shutil
import signal
import socket

import fsspec
import pytest
import tensorstore
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from orbax.checkpoint._src.path import gcs_utils
from orbax.checkpoint._src.serialization import tensorstore_utils

import nlm_jax
from nlm_jax import NlmError
from nlm_jax.runtime import buckets
from tests import helpers

URL = "gs://bucket/runs/story"


class StandIn(DirFileSystem):
    def _join(self, path):
        return super()._join(path.removeprefix("gs://") if isinstance(path, str) else path)


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """Python's file operations and TensorStore's both go to the folder. Nothing may connect."""
    from etils.epath import backend

    def refuse(*_):
        raise AssertionError("a connection was attempted")

    def local(path):
        return str(path).replace("gs://", f"{tmp_path}/")

    def guarded(open_store):
        """TensorStore connects from C++, where the guards on Python's sockets do not reach."""

        def checked(spec, *arguments, **options):
            if re.search(r"gs:/|gcs", str(spec)):
                refuse()
            return open_store(spec, *arguments, **options)

        return checked

    build = tensorstore_utils.build_kvstore_tspec
    storage, usual = StandIn(str(tmp_path), LocalFileSystem(auto_mkdir=True)), fsspec.filesystem
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(
        fsspec, "filesystem", lambda name, **k: storage if name == "gcs" else usual(name, **k)
    )
    monkeypatch.setattr(backend.fsspec_backend, "fs", lambda path: storage)
    monkeypatch.setattr(tensorstore, "open", guarded(tensorstore.open))
    monkeypatch.setattr(tensorstore.KvStore, "open", guarded(tensorstore.KvStore.open))
    monkeypatch.setattr(
        tensorstore_utils,
        "build_kvstore_tspec",
        lambda directory, *rest, **options: build(local(directory), *rest, **options),
    )
    monkeypatch.setattr(
        gcs_utils,
        "get_kvstore_for_gcs",
        lambda path: {"driver": "file", "path": local(path)},
        raising=False,  # The onnx extra holds Orbax to 0.11, which lacks it.
    )
    monkeypatch.setattr(gcs_utils, "is_hierarchical_namespace_enabled", lambda path: False)
    monkeypatch.setenv("NLM_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bucket").mkdir()
    return tmp_path / "bucket"


@pytest.mark.slow
def test_a_run_in_a_bucket_resumes_on_another_machine_and_ends_as_a_local_one(bucket, tmp_path):
    (data := tmp_path / "story.txt").write_text(helpers.story(60))
    settings = helpers.SMALL | {"train.steps": 12, "train.log_every": 1, "train.eval_every": 4}
    settings |= {"tokenizer.name": "character", "data.max_length": 16, "decode.max_new_tokens": 4}

    def train(out, **options):
        return nlm_jax.train("lm", data=data, out=out, settings=settings, **options)

    def stop(line):
        if line["step"] == 5:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(KeyboardInterrupt):
        train(URL, trackers=[stop])
    shutil.rmtree(tmp_path / "cache")
    steps = []
    train(URL, trackers=[lambda line: steps.append(line["step"])])
    assert 5 < steps[0] < 12

    expected, stored = train(tmp_path / "local"), bucket / "runs/story"
    helpers.assert_same_weights(stored, tmp_path / "local")
    assert helpers.logged(stored) == helpers.logged(tmp_path / "local")
    assert {"checkpoints", "report.html", "tensorboard"} < {path.name for path in stored.iterdir()}
    assert not (tmp_path / "gs:").exists()

    shutil.rmtree(tmp_path / "cache")
    assert nlm_jax.load(URL)("the film") == expected("the film")
    rows = helpers.json_lines(helpers.nlm("compare", URL, "local", "--json").stdout)
    assert rows[0]["results"]["loss"] == rows[1]["results"]["loss"]
    shutil.rmtree(stored)
    with pytest.raises(NlmError, match="nothing at gs://bucket/runs/story"):
        nlm_jax.load(URL)


@pytest.mark.parametrize(
    ("out", "message"),
    [("gs://bucket", "neither a run folder"), ("s3://bucket/run", "not of a Google Cloud")],
)
def test_other_files_and_other_urls_are_refused(bucket, tiny_bert, reviews, out, message):
    (bucket / "thesis.tex").write_text("mine")
    with pytest.raises(NlmError, match=message):
        helpers.train(tiny_bert, reviews, out)
    assert helpers.contents(bucket) == {bucket / "thesis.tex": b"mine"}


def test_a_second_trainer_is_refused_and_a_run_that_cannot_be_stored_fails(
    bucket, tiny_bert, reviews, tmp_path, monkeypatch
):
    def from_another_machine(_):
        with monkeypatch.context() as patch, pytest.raises(NlmError, match="Another process"):
            patch.setenv("NLM_CACHE", str(tmp_path / "elsewhere"))
            helpers.train(tiny_bert, reviews, URL)
        monkeypatch.setattr(buckets, "_copy", lambda *_: 1 / 0)

    settings = {"train.steps": 4, "train.checkpoint_every": 2, "train.keep_every": 2}
    with pytest.raises(NlmError, match="could not be stored") as raised:
        helpers.train(tiny_bert, reviews, URL, settings, trackers=[from_another_machine])
    assert raised.value.exit_code == 1
    assert not list(bucket.glob("runs/story/checkpoints/2")) + list(bucket.rglob(".lock"))
