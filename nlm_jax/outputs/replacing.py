"""Which files an output may replace: only one that is still as a command wrote it."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from nlm_jax.errors import NlmError, listing
from nlm_jax.files import cache_folder


@contextmanager
def output_file(
    path: Path, suffixes: Sequence[str], overwrite: bool, inputs: Sequence[str] = ()
) -> Iterator[None]:
    """Refuse a path before the work that would fill it, and afterwards remember the file."""
    if path.is_dir():
        raise NlmError(f"{path} is a folder.\nName a file.")
    if path.suffix.lower() not in suffixes:
        raise NlmError(
            f"{path} is not a kind of file that can be written.\n"
            f"Name a file that ends in {listing(suffixes)}."
        )
    if any(Path(name).resolve() == path.resolve() for name in inputs):
        raise NlmError(f"{path} is also the input.\nGive the output another name.")
    if path.is_file() and path.stat().st_size and not (overwrite or _receipt(path).exists()):
        raise NlmError(
            f"{path} exists, and is not an earlier output, or has been edited since.\n"
            "Give another name, or pass --overwrite to replace it."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    yield
    with suppress(OSError):  # Without a cache, the next command just needs --overwrite.
        (receipt := _receipt(path)).parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()


def _receipt(path: Path) -> Path:
    """It is for these contents at this place. An output that was moved is being kept."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(bytes(path.resolve()))
    return cache_folder() / "outputs" / digest.hexdigest()[:32]
