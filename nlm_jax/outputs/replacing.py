"""Which files an output may replace: only one that is still as a command wrote it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from nlm_jax.data.formats.locations import files_matching
from nlm_jax.errors import NlmError, listing
from nlm_jax.files import is_an_output, note_output, user_path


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
    if any(_is_among(path, source) for source in inputs):
        raise NlmError(f"{path} is also the input.\nGive the output another name.")
    if path.is_file() and path.stat().st_size and not (overwrite or is_an_output(path)):
        raise NlmError(
            f"{path} exists, and is not an earlier output, or has been edited since.\n"
            "Give another name, or pass --overwrite to replace it."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    yield
    note_output(path)


def _is_among(path: Path, source: str) -> bool:
    """Tell whether a file is read as a part of a source, or would be once it is written."""
    if (named := user_path(source)).is_dir():  # which holds a folder for each class
        return named.resolve() in path.resolve().parents[1:]
    if named.exists() or not path.exists():
        return named.resolve() == path.resolve() or (path.exists() and path.samefile(named))
    return any(path.samefile(file) for file in files_matching(str(named)))
