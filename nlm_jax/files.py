"""Reading JSON with clear errors, and writing so that a crash leaves no half-written output."""

import glob
import hashlib
import json
import math
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from nlm_jax.errors import NO_ROOM, NlmError

FORMAT_VERSION = 3  # of run folders and model folders
UNFINISHED = ".unfinished"
KEPT = "kept"  # in a run folder, with a model for each step that is kept
WEIGHTS = "weights"  # in the folder of a finished `fit`
LOCK = ".lock"  # in a folder that a process is training in


def user_path(name: str | Path) -> Path:
    """Expand ~ to the home folder. `Path.expanduser` would raise on a file called ~draft.csv."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def cache_folder() -> Path:
    """Return the folder for what can be made or fetched again."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "nlm_jax"
    return user_path(os.environ.get("NLM_CACHE") or usual)


def private_cache(kind: str) -> Path:
    """Make a folder in the cache that only this user can open, since it tells of their data."""
    (folder := cache_folder() / kind).mkdir(parents=True, exist_ok=True)
    if folder.stat().st_mode & 0o077:
        folder.chmod(0o700)
    return folder


def _make_private(path: Path) -> None:
    for entry in (path, *path.rglob("*")):
        entry.chmod(entry.stat().st_mode & 0o700)


def cached_folder(
    kind: str, name: str, is_whole: Callable[[Path], bool], write: Callable[[Path], None]
) -> Path:
    """Return a folder in the cache, which one process writes if it is not there."""
    if is_whole(folder := cache_folder() / kind / name):
        with suppress(OSError):  # An earlier release left it open, and it may be read-only now.
            private_cache(kind)
        return folder
    try:
        private_cache(kind)
        with filelock.FileLock(folder.with_suffix(".lock")):
            if not is_whole(folder):
                remove_drafts(folder)
                with atomically(folder) as draft:
                    write(draft)
                    _make_private(draft)
    except OSError as error:
        raise NlmError(
            f"The cache, {cache_folder()}, cannot be written: {error.strerror or error}.\n"
            "Set NLM_CACHE to a folder that you may write to, on a disk with room."
        ) from error
    return folder


def remembered(paths: Sequence[Path], key: object, work_out: Callable[[], Any]) -> Any:
    """Return what `work_out` finds in some files, cached as JSON until one of them changes."""

    def stamps() -> list[tuple[Any, ...]]:
        # Unlike the time of the last write, that of the last change cannot be set back.
        found = ((path.resolve(), path.stat()) for path in paths)
        return [(path, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in found]

    digest = hashlib.sha256(repr((before := stamps(), key)).encode()).hexdigest()
    note = cache_folder() / "notes" / f"{digest[:32]}.json"
    with suppress(OSError, ValueError):
        return json.loads(note.read_bytes())
    text = json.dumps(work_out())
    with suppress(OSError):  # It only saves time.
        private_cache("notes")
        if stamps() == before:
            write_text(note, text)
            _make_private(note)
    return json.loads(text)


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a place to write a file or folder, and move it to `path` once it is whole.

    Each writer has a draft of its own, so of two at once one wins whole.
    """
    path = path.resolve()  # a link is written through, and not replaced
    draft, old = _draft_of(path), _draft_of(path)
    try:
        yield draft
        for file in draft.rglob("*") if draft.is_dir() else [draft]:
            if file.is_file():
                with file.open("rb+") as stream:
                    os.fsync(stream.fileno())
        if draft.is_dir() and path.exists():
            path.replace(old)  # deleting it in place could leave half of it
        elif path.is_file():
            shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:
        if error.errno in NO_ROOM or UNFINISHED in str(error.filename):  # nobody knows of a draft
            error.filename, error.filename2 = str(path), None
        raise
    finally:
        if old.exists() and not path.exists():  # stopped between the two moves
            old.replace(path)
        remove(draft)
        remove(old)


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}{UNFINISHED}")


def is_an_output(path: Path) -> bool:
    """Tell whether a file is still as a command wrote it. One that was moved is being kept."""
    receipt = _receipt(path)
    return receipt.is_file() and receipt.read_bytes() == _digest(path)


def note_output(path: Path) -> None:
    with suppress(OSError):  # Without a cache, the next command just needs --overwrite.
        private_cache("outputs")
        _receipt(path).write_bytes(_digest(path))


def _receipt(path: Path) -> Path:
    return cache_folder() / "outputs" / hashlib.sha256(bytes(path.resolve())).hexdigest()[:32]


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def remove_drafts(path: Path) -> None:
    """Remove the drafts that a killed process left. The caller's lock keeps writers out."""
    for draft in path.parent.glob(f".{glob.escape(path.name)}.*{UNFINISHED}"):
        remove(draft)


def remove(path: Path) -> None:
    """Remove a file or folder. A folder is renamed first, so a kill cannot leave half of it."""
    if path.is_dir():
        shutil.rmtree(path if path.suffix == UNFINISHED else path.rename(_draft_of(path)))
    else:
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomically(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="")


def to_json(value: Any, indent: int | None = None) -> str:
    """Return strict JSON, in which a NaN or an infinity becomes null."""
    text = json.dumps(_finite(value), indent=indent, ensure_ascii=False)
    # JSON lets these control characters stand, but a terminal would obey them.
    return re.sub("[\x7f-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", text)


def _finite(value: Any) -> Any:
    if hasattr(value, "tolist"):  # an array
        return _finite(value.tolist())
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


def read_json(path: Path, kind: type = dict) -> Any:
    """Read a file that holds one JSON object, or a list if that is the `kind`."""
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise NlmError(f"{path} is not valid JSON: {error}.\nRestore it from a copy.") from error
    if not isinstance(value, kind):
        wanted = "object" if kind is dict else "list"
        raise NlmError(f"{path} should hold a JSON {wanted}.\nRestore it from a copy.")
    return value


def check_format(path: Path, contents: dict[str, Any]) -> None:
    """Refuse a file of ours that a later release wrote."""
    version = contents.get("format_version")
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise NlmError(
            f"{path} has format_version {version}, and this release reads up to {FORMAT_VERSION}.\n"
            "Upgrade nlm-jax."
        )
