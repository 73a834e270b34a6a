"""Folders in Google Cloud Storage, as local copies that are fetched and published."""

import hashlib
import os
import re
import secrets
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
from etils import epath
from etils.epath.backend import fsspec_backend

from nlm_jax import files
from nlm_jax.errors import NlmError, first_line
from nlm_jax.files import KEPT, LOCK, WEIGHTS

NEVER_READ = ("checkpoints", "tensorboard", KEPT, WEIGHTS)  # from the copy
RENEWAL = 20  # seconds between the writes of a lock
LEASE = 120  # seconds until a lock counts as abandoned


def as_url(place: str | Path) -> str | None:
    """Return a bucket's URL, or `None` for a local path. A `Path` has lost one of its slashes."""
    found = re.fullmatch(r"(\w\w+):/+(.*?)/*", str(place))
    if found and (found[1] != "gs" or not found[2]):
        raise NlmError(
            f"{found[1]}://{found[2]} is a URL, but not of a Google Cloud Storage bucket.\n"
            "Give gs://BUCKET/FOLDER, a local folder, or the place where that one is mounted."
        )
    return f"gs://{found[2]}" if found else None


def on_disk(name: str) -> str:
    """Fetch a bucket's folder and return its copy's path, or return any other name as it is."""
    if (url := as_url(name)) is None:
        return name
    (mirror := Mirror(url)).fetch()
    if not (mirror.path / "config.json").exists():
        raise NlmError(f"There is nothing at {url}.\nCheck the spelling.")
    return str(mirror.path)


def write_anywhere(path: Path, text: str) -> None:
    """Write a text file to a disk or a bucket."""
    if url := as_url(path):
        with _reaching(url) as file:
            file.write_text(text)
    else:
        files.write_text(path, text)


class Mirror:
    """One host's copy of a run folder or a model folder, since an object cannot be appended to.

    A file that has been copied either way gets the object's time, and is not copied again.
    """

    def __init__(self, url: str, host: int = 0) -> None:
        self.url = url
        digest = hashlib.sha256(url.encode()).hexdigest()[:16]
        self.path = files.cache_folder() / "buckets" / f"{Path(url).name}-{digest}-{host}"

    def fetch(self, skip: tuple[str, ...] = ()) -> None:
        """Download what has changed, unless a run is training in the copy, which is then newer."""
        files.private_cache("buckets")
        self.path.mkdir(exist_ok=True)
        lock = filelock.FileLock(self.path / LOCK, timeout=0)
        turn = filelock.FileLock(f"{self.path}.lock")  # Readers wait for each other.
        with turn, suppress(filelock.Timeout), lock, _reaching(self.url) as folder:
            if (names := _names_in(folder)) and "config.json" not in names:
                raise NlmError(
                    f"{self.url} has files, but is neither a run folder nor a model folder.\n"
                    "Give one that is or, to train, a new one."
                )
            _download(folder, self.path, skip + NEVER_READ)

    def lock(self) -> None:
        """Take the bucket's folder for this copy. A trainer that is killed lets its lease lapse."""
        if not (name := self.path.with_name(f"{self.path.name}.name")).exists():
            files.write_text(name, secrets.token_hex(16))
        self._name = name.read_text(encoding="utf-8")
        self._done = threading.Event()
        with _reaching(self.url) as folder:
            lock = folder / LOCK
            if lock.exists() and time.time() - lock.stat().mtime < LEASE:
                self._check_lock(folder)
            lock.write_text(self._name)
        self._renewing = threading.Thread(target=self._renew, daemon=True)
        self._renewing.start()

    def _renew(self) -> None:
        while not self._done.wait(RENEWAL):
            with suppress(NlmError), _reaching(self.url) as folder:
                self._check_lock(folder)
                (folder / LOCK).write_text(self._name)

    def _check_lock(self, folder: epath.Path) -> None:
        if (folder / LOCK).exists() and (folder / LOCK).read_text() != self._name:
            raise NlmError(
                f"Another process is training in {self.url}.\nWait for it, or give another --out. "
                f"If it was killed, its lock lapses after {LEASE} seconds."
            )

    def unlock(self) -> None:
        """Stop renewing the lock, and remove it."""
        self._done.set()
        self._renewing.join()
        with suppress(NlmError), _reaching(self.url) as folder:
            self._check_lock(folder)
            (folder / LOCK).unlink()

    def publish(self, first: str, last: str) -> None:
        """Upload what has changed, with the files of these names first and last."""
        paths = (path for path in self.path.rglob("[!.]*") if path.is_file())
        names = [path.relative_to(self.path).as_posix() for path in paths]
        with _reaching(self.url) as folder:
            self._check_lock(folder)  # Of two that took it at once, the later one has it.
            for name in sorted(names, key=lambda name: (name != first, name == last)):
                if not _are_alike(here := self.path / name, there := folder / name):
                    _copy(here, there)
                    os.utime(here, (there.stat().mtime,) * 2)

    def remove(self, name: str) -> None:
        """Remove a file or a folder from the bucket."""
        with _reaching(self.url) as folder:
            if (entry := folder / name).exists():
                if entry.is_dir():
                    entry.rmtree()
                else:
                    entry.unlink()


def _download(there: epath.Path, here: Path, skip: tuple[str, ...] = ()) -> None:
    names = _names_in(there)
    here.mkdir(exist_ok=True)
    for gone in (path for path in here.glob("[!.]*") if path.name not in names):
        files.remove(gone)
    for name in names.difference(skip):
        if (there / name).is_dir():
            _download(there / name, here / name)
        elif not _are_alike(here / name, there / name):
            with files.atomically(here / name) as draft:
                _copy(there / name, draft)
                os.utime(draft, ((there / name).stat().mtime,) * 2)


def _copy(source: Path | epath.Path, target: Path | epath.Path) -> None:
    with source.open("rb") as read, target.open("wb") as written:
        shutil.copyfileobj(read, written, 2**24)


def _names_in(folder: epath.Path) -> set[str]:
    """List a folder, without any name that would lead out of the copy."""
    entries = folder.iterdir() if folder.exists() else ()
    return {entry.name for entry in entries if entry != folder and entry.name not in ("..", LOCK)}


def _are_alike(here: Path, there: epath.Path) -> bool:
    if not (here.exists() and there.exists()):
        return False
    ours, theirs = here.stat(), there.stat()
    return (ours.st_size, ours.st_mtime) == (theirs.length, theirs.mtime)


@contextmanager
def _reaching(url: str) -> Iterator[epath.Path]:
    try:
        fsspec_backend.fs(url).invalidate_cache()  # Another host may have written since.
        yield epath.Path(url)
    except NlmError:
        raise
    except Exception as error:  # of gcsfs, Google's authentication and the HTTP client
        raise NlmError(
            f"{url} cannot be reached: {first_line(error) or type(error).__name__}.\n"
            "Check the bucket's name, the network and your Google credentials. "
            "A run resumes with the same command."
        ) from error
