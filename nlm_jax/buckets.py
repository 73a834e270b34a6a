"""Folders in Google Cloud Storage, as local copies that are fetched and published."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from nlm_jax.errors import NlmError, first_line
from nlm_jax.files import LOCK, atomically, cache_folder, read_json, write_json, write_text

NEVER_READ = ("checkpoints/", "tensorboard/")  # from the copy


def as_url(place: str | Path) -> str | None:
    """None for a local path. A `Path` has lost one of the two slashes."""
    found = re.fullmatch(r"(\w\w+):/+(.*?)/*", str(place))
    if found and (found[1] != "gs" or not found[2]):
        raise NlmError(
            f"{found[1]}://{found[2]} is a URL, but not of a Google Cloud Storage bucket.\n"
            "Give gs://BUCKET/FOLDER, a local folder, or the place where that one is mounted."
        )
    return f"gs://{found[2]}" if found else None


def on_disk(name: str) -> str:
    """A name as it is, unless it is a bucket's folder."""
    if (url := as_url(name)) is None:
        return name
    (mirror := Mirror(url)).fetch()
    if not (mirror.path / "config.json").exists():
        raise NlmError(f"There is nothing at {url}.\nCheck the spelling.")
    return str(mirror.path)


def write_anywhere(path: Path, text: str) -> None:
    if url := as_url(path):
        with _storage(url) as storage:
            storage.pipe_file(url, text.encode())
    else:
        write_text(path, text)


class Mirror:
    """One host's copy of a run folder or a model folder."""

    def __init__(self, url: str, host: int = 0) -> None:
        self.url, digest = url, hashlib.sha256(url.encode()).hexdigest()[:16]
        self.path = cache_folder() / "buckets" / f"{Path(url).name}-{digest}-{host}"
        # For each file, its versions here and there when they were last the same.
        self._record = self.path.with_name(f"{self.path.name}.json")

    def fetch(self, skip: tuple[str, ...] = ()) -> None:
        """A copy that a run is training in is newer than the bucket, and is left alone."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / LOCK, timeout=0)
        turn = filelock.FileLock(self._record.with_suffix(".lock"))  # readers wait for each other
        with turn, suppress(filelock.Timeout), lock, _storage(self.url) as storage:
            there, here, same = self._there(storage), self._here(), self._same()
            if there and "config.json" not in there:
                raise NlmError(
                    f"{self.url} has files, but is neither a run folder nor a model folder.\n"
                    "Give one that is or, to train, a new one."
                )
            for name in here.keys() - there.keys():
                (self.path / name).unlink()
            for folder in sorted(self.path.rglob("*"), reverse=True):
                with suppress(OSError):
                    folder.rmdir()  # only if it is empty
            for name, version in there.items():
                is_current = same.get(name) == [here.get(name), version]
                if not (is_current or name.startswith(skip + NEVER_READ)):
                    (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                    with atomically(self.path / name) as draft:
                        storage.get_file(f"{self.url}/{name}", str(draft))
                    same[name] = [_version(self.path / name), version]
            write_json(self._record, same)

    def publish(self, first: str, last: str) -> None:
        """Upload what has changed, each file whole or not at all."""
        here, same = self._here(), self._same()
        with _storage(self.url) as storage:
            for name in sorted(here, key=lambda name: (name == last) - (name == first)):
                if same.get(name, [None])[0] != here[name]:
                    storage.put_file(str(self.path / name), url := f"{self.url}/{name}")
                    same[name] = [here[name], _stored_version(storage.info(url))]
        write_json(self._record, same)

    def _same(self) -> dict[str, list[str]]:
        return read_json(self._record) if self._record.exists() else {}

    def _here(self) -> dict[str, str]:
        files = (path for path in self.path.rglob("[!.]*") if path.is_file())
        return {file.relative_to(self.path).as_posix(): _version(file) for file in files}

    def _there(self, storage: Any) -> dict[str, str]:
        storage.invalidate_cache()
        root = self.url.removeprefix("gs://") + "/"
        return {
            path.removeprefix(root): _stored_version(info)
            for path, info in storage.find(self.url, detail=True).items()
            # An object's name is any text, and must not lead out of the copy.
            if not path.endswith("/") and {"", ".."}.isdisjoint(path.split("/"))
        }


def _version(file: Path) -> str:
    status = file.stat()
    return f"{status.st_size} {status.st_mtime_ns}"


def _stored_version(info: dict[str, Any]) -> str:
    return f"{info['size']} {info.get('generation') or info.get('mtime')}"


@contextmanager
def _storage(url: str) -> Iterator[Any]:
    import fsspec

    try:
        yield fsspec.filesystem("gcs")
    except NlmError:
        raise
    except Exception as error:  # of gcsfs, Google's authentication and the HTTP client
        raise NlmError(
            f"{url} cannot be reached: {first_line(error) or type(error).__name__}.\n"
            "Check the bucket's name, the network and your Google credentials. "
            "A run resumes with the same command."
        ) from error
