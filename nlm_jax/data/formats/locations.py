"""Which files a SOURCE names: one, those of a glob, or those of a data set on the hub."""

import fnmatch
import glob
import re
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from nlm_jax import console
from nlm_jax.config.run import Source
from nlm_jax.errors import NlmError, did_you_mean, first_line
from nlm_jax.files import is_an_output, user_path

HUB = "hf://"
HUB_FILES = r"hf://datasets/([^/]+/[^/@]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?/(.+)"


def only(source: Source) -> str:
    """Return the one file or glob of a task that does not read parallel files."""
    sources = [source] if isinstance(source, str) else source
    if len(sources) != 1:
        raise NlmError(
            f"{len(sources)} sources are given, where one is read.\n"
            "For several files, give a quoted glob such as 'data/*.txt'."
        )
    return sources[0]


def find_files(source: str) -> list[Path]:
    if source.startswith(HUB):
        return _hub_files(source)
    path = user_path(source)
    if path.is_dir():
        raise NlmError(
            f"{source} is a folder.\nName a file in it, or a glob such as '{path}/*.csv'."
        )
    if path.exists():
        return [path]
    if files := files_matching(str(path)):
        return files
    beside = [str(file) for file in path.parent.glob("*") if file.is_file()]
    hint = did_you_mean(str(path), beside) or "Check the path."
    if not (path.is_absolute() or path.parent.exists()):
        hint += " Those in an experiment file are under --data-root or NLM_DATA."
    raise NlmError(f"{source} does not exist.\n{hint}")


def files_matching(pattern: str) -> list[Path]:
    """Return a glob's files, less a command's own outputs, such as audit.csv, among them."""
    matches = map(Path, sorted(glob.glob(pattern, recursive=True)))  # noqa: PTH207
    files = [match for match in matches if match.is_file()]
    outputs = set(filter(is_an_output, files))
    if len(outputs) == len(files):
        return files
    for output in outputs:
        _say_once(f"{output} is an earlier output, so {pattern} leaves it out.")
    return [file for file in files if file not in outputs]


_say_once = cache(console.say)


def _hub_files(source: str) -> list[Path]:
    """Download files to the usual Hugging Face cache, from which they are also read offline."""
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    parts = re.fullmatch(HUB_FILES, source)
    if parts is None:
        raise NlmError(f"{source} names no file.\nWrite hf://datasets/OWNER/NAME/PATH.")
    name, revision, path = parts.groups()
    # The hub's * crosses folders. Its ** is the same, but must also match no folder at all.
    pattern = path.replace("**/", "*")
    if path.endswith("/"):
        pattern += "*"
    revision = revision and unquote(revision)
    try:
        with disable_progress_bars():
            folder = snapshot_download(
                name, repo_type="dataset", revision=revision, allow_patterns=pattern
            )
    except errors.RepositoryNotFoundError as error:
        raise NlmError(
            f"{name} is not a data set on huggingface.co that you can read.\n"
            "Check the spelling. A private or gated one needs HF_TOKEN."
        ) from error
    except Exception as error:  # the HTTP client's errors share no class with the library's
        raise NlmError(
            f"{source} could not be fetched ({first_line(error)}).\n"
            "Check the name and the network, or download the file elsewhere and give its path."
        ) from error
    cached = {f.relative_to(folder).as_posix(): f for f in Path(folder).rglob("*") if f.is_file()}
    if files := [cached[file] for file in sorted(fnmatch.filter(cached, pattern))]:
        return files
    raise NlmError(f"{name} has no file {path}.\nSee its files on huggingface.co.")
