"""What the command settles for its process, and a library should leave to its caller."""

import gc
import hashlib
import logging
import os
import platform
import re
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import absl.logging

from nlm_jax.files import cache_folder

MOST_COMPILED = 2**30  # bytes, beyond which the least recently used programs go


def restart_in_utf8() -> None:
    """Restart Python in UTF-8 mode, since the tokenizers and Orbax take paths to be UTF-8."""
    if sys.getfilesystemencoding() == "utf-8":
        return
    with suppress(UnicodeDecodeError):  # The arguments may really be in the locale's encoding.
        for argument in (str(Path.cwd()), *sys.argv):
            os.fsencode(argument).decode()
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])


def prepare() -> None:
    """Set the process up for a command. Call this before JAX is imported."""
    _keep_compiled_programs()
    if "--debug" not in sys.argv:
        _hide_tracebacks_of_a_failed_save()
    # Importing and tracing make millions of objects that last, and each collection visits them.
    gc.set_threshold(50_000)


def _hide_tracebacks_of_a_failed_save() -> None:
    """Hide the traceback that Orbax prints for each array, since our message gives the cause."""
    usual = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            usual(unraisable)

    sys.unraisablehook = hook
    warnings.filterwarnings("ignore", "coroutine 'async_serialize")
    for logger in (absl.logging.get_absl_logger(), logging.getLogger("asyncio")):
        logger.addFilter(lambda record: record.levelno < logging.ERROR)


def _keep_compiled_programs() -> None:
    """Turn on JAX's compilation cache, by the variables that JAX reads when it is imported."""
    # Only the first host would keep them, and the others might wait for it to compile with them.
    if "JAX_COMPILATION_CACHE_DIR" in os.environ or os.environ.get("NLM_HOSTS"):
        return
    folder = cache_folder() / "compiled" / _processor()
    with suppress(OSError):  # With nowhere to keep them, each run compiles afresh.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
            os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(MOST_COMPILED))
            os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
            _empty_on_faults(folder)


def _empty_on_faults(folder: Path) -> None:
    """Empty the cache when JAX warns of a damaged program or a full disk, as it would each run."""
    show = warnings.showwarning

    def handle(message: Warning | str, *where: Any, **more: Any) -> None:
        if "persistent compilation cache" not in str(message):
            show(message, *where, **more)
            return
        for program in folder.glob("[!.]*"):
            with suppress(OSError):
                program.unlink()

    warnings.showwarning = handle


def _processor() -> str:
    """Return a digest of the CPU's features, since unlike machines may share a home folder."""
    info = Path("/proc/cpuinfo")
    features = info.exists() and re.search(r"(?m)^(flags|Features).*", info.read_text("utf-8"))
    kind = f"{platform.machine()} {features[0] if features else ''}"
    return hashlib.sha256(kind.encode()).hexdigest()[:8]
