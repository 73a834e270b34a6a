"""Shared fixtures, and the skips for tests that need the peer, the hub, data or a browser."""

import functools
import gc
import importlib.metadata
import importlib.util
import os
import shutil
from pathlib import Path

import psutil
import pytest

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")  # must be set before JAX starts
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# Two workers fill the cores, where more threads would only spin as they wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Tests spend most of their time compiling tiny programs. Set XLA_FLAGS= to have them optimised.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    " --xla_llvm_disable_expensive_passes=true"
    + " --xla_cpu_use_fusion_emitters=false"  # which a later XLA refuses
    * importlib.metadata.version("jaxlib").startswith("0.10."),
)

from nlm_jax import heap
from nlm_jax.report import runs
from nlm_jax.report.runs import render_report
from tests import helpers

PEERS = ("torch", "transformers", "sentence_transformers", "peft", "gensim")
LONGEST = ("test_hosts.py", "test_processes.py", "test_docs.py", "test_gallery.py")
MOST_MEMORY = 4 << 30  # bytes of a worker, between two files
# As in the command. Importing and tracing would otherwise spend a tenth of their time collecting.
gc.set_threshold(50_000)


@functools.cache
def _missing(marker):
    if marker == "peer" and not all(map(importlib.util.find_spec, PEERS)):
        return "needs PyTorch, Transformers, sentence-transformers, PEFT and gensim"
    if marker == "onnx" and not importlib.util.find_spec("jax2onnx"):
        return "needs the extra onnx"
    if marker == "harness" and not importlib.util.find_spec("lm_eval"):
        return "needs the extra harness"
    if marker == "docs" and not importlib.util.find_spec("myst_nb"):
        return "needs the extra docs"
    if marker == "data" and not (Path(os.environ.get("NLM_DATA", "")) / "glue").is_dir():
        return "needs the GLUE files under NLM_DATA"
    if marker == "browser" and not (
        importlib.util.find_spec("playwright") and shutil.which("chromium")
    ):
        return "needs Playwright, and chromium on PATH"
    if marker == "cuda" and not (
        os.environ.get("NLM_CUDA_PATH") or importlib.util.find_spec("jax_plugins")
    ):
        return "needs JAX's CUDA plug-in, installed or under NLM_CUDA_PATH"
    if marker == "hub":
        import huggingface_hub

        try:
            huggingface_hub.model_info(helpers.MINILM, timeout=60)
        except Exception as error:
            return f"needs the Hugging Face hub ({type(error).__name__})"
    return None


def pytest_collection_modifyitems(items):
    """The longest files start first, so that neither worker is left with one at the end."""
    items.sort(key=lambda item: item.path.name not in LONGEST)


def pytest_runtest_setup(item):
    for marker in ("peer", "data", "hub", "browser", "cuda", "onnx", "harness", "docs"):
        if item.get_closest_marker(marker) and (reason := _missing(marker)):
            (pytest.fail if os.environ.get("NLM_NO_SKIPS") else pytest.skip)(reason)
    # A hook and not a fixture, so that it also holds for the runs that a module's fixtures train.
    runs.render_report = render_report if item.get_closest_marker("report") else lambda *_: ""


@pytest.fixture(autouse=True)
def short_collections():
    """Training collects garbage several times, and would walk all that earlier tests have left."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def bounded_memory():
    """A worker would hold over 10 GB of compiled programs and frozen garbage by the end."""
    import jax

    yield
    if psutil.Process().memory_info().rss > MOST_MEMORY:
        jax.clear_caches()
        gc.unfreeze()
        gc.collect()
        heap.return_freed_memory()


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Many tests compile the same tiny programs, in this process and in those that it starts."""
    import jax

    base = tmp_path_factory.getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled"
    options = {
        "jax_compilation_cache_dir": os.environ.get("JAX_COMPILATION_CACHE_DIR", str(shared)),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    for name, value in options.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


@pytest.fixture(scope="session", autouse=True)
def token_cache(tmp_path_factory):
    os.environ["NLM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def glue():
    return Path(os.environ["NLM_DATA"]) / "glue"


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    return helpers.write_tiny_bert(tmp_path_factory.mktemp("tiny-bert"))


@pytest.fixture(scope="session")
def reviews(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "reviews.csv"
    return helpers.write_csv(path, [("text", "label"), *helpers.reviews(200)])


@pytest.fixture(scope="session")
def trained(tmp_path_factory, tiny_bert, reviews):
    """The folder of a finished classification run. Tests must not change it."""
    out = tmp_path_factory.mktemp("runs") / "reviews"
    helpers.train(tiny_bert, reviews, out)
    return out
