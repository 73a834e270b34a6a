"""Downloading from the Hugging Face hub, and using its cache when the hub does not answer."""

import time
from contextlib import nullcontext, suppress
from functools import lru_cache
from pathlib import Path

from nlm_jax import console
from nlm_jax.config.presets import ALL_PRESETS
from nlm_jax.errors import Unavailable, did_you_mean, first_line
from nlm_jax.files import write_text

ENOUGH = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
WITH_A_CACHE, WITHOUT = 10, 30  # seconds that the hub has to answer
CONVERTER = "SFconvertbot"  # the hub's own account
CONVERSION = "Adding `safetensors` variant of this model"  # the title of its pull requests


def download(name: str, patterns: list[str], show_progress: bool = False) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    preset = f"{near} " if "/" not in name and (near := did_you_mean(name, ALL_PRESETS)) else ""
    repository, _, revision = name.partition("@")
    files, silence = _files_of(repository, revision or None, int(time.monotonic() // 60))
    try:
        with nullcontext() if show_progress else disable_progress_bars():
            found = snapshot_download(
                repository,
                revision=revision or None,
                allow_patterns=patterns,
                local_files_only=silence is not None,
            )
    except errors.RevisionNotFoundError as error:
        raise Unavailable(
            f"{repository} has no revision {revision}.\nGive one of its branches, tags or commits."
        ) from error
    except errors.GatedRepoError as error:
        raise Unavailable(
            f"{name} is a gated model.\nAccept its terms on huggingface.co, and set HF_TOKEN."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise Unavailable(
            f"{name} is neither a folder nor a model on huggingface.co.\n"
            f"{preset}Check the spelling. A private model needs HF_TOKEN."
        ) from error
    except Exception as error:  # the HTTP client's errors share no class with the library's
        # Transformers fetches fewer files than we do, and what it has cached should work offline.
        cached = getattr(error, "snapshot_path", None)
        if cached and all(Path(cached, part).exists() for part in ENOUGH):
            return Path(cached)
        cause = silence or first_line(error.__cause__ or error)
        raise Unavailable(
            f"{name} is not a folder, and could not be fetched from huggingface.co ({cause}).\n"
            f"{preset}Check the name and the network. Or download the model's config.json, "
            "tokenizer files and model.safetensors elsewhere, and give their folder, as in "
            "--model FOLDER."
        ) from error
    for absent in (p for p in patterns if files and p not in files and "*" not in p):
        with suppress(OSError):
            _mark_of_absence(Path(found), absent).parent.mkdir(parents=True, exist_ok=True)
            _mark_of_absence(Path(found), absent).touch()
    return Path(found)


@lru_cache(maxsize=8)
def _files_of(repository: str, revision: str | None, minute: int) -> tuple[set[str], str | None]:
    """Return a model's files, or why the hub is silent. The library would wait without limit."""
    from huggingface_hub import constants, model_info, try_to_load_from_cache

    try:
        weights = "model.safetensors", "model.safetensors.index.json"
        cached = (try_to_load_from_cache(repository, n, revision=revision) for n in weights)
        has_weights = any(isinstance(path, str) for path in cached)
        seconds = WITH_A_CACHE if has_weights else max(WITHOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT)
        info = model_info(repository, revision=revision, timeout=seconds)
    except Exception as error:
        if "Timeout" not in type(error).__name__:  # The download then names the cause.
            return set(), None
        console.warn(f"The hub has not answered in {seconds} seconds, so its cache is used.")
        return set(), "it did not answer"
    return {file.rfilename for file in info.siblings or ()}, None


def may_lack(folder: Path, name: str) -> bool:
    """Say whether a model in the hub's cache could have a file that was never downloaded."""
    if not folder.match("models--*/snapshots/*") or (folder / name).exists():
        return False
    if _mark_of_absence(folder, name).exists():
        return False
    listing = folder.parents[1] / "trees" / f"{folder.name}.json"
    return not listing.exists() or f'"{name}"' in listing.read_text(encoding="utf-8")


def _mark_of_absence(snapshot: Path, name: str) -> Path:
    """Return the file that says that a model lacks another. The hub's library keeps these too."""
    return snapshot.parents[1] / ".no_exist" / snapshot.name / name


def conversion_note(snapshot: Path) -> Path:
    """Return the file that notes a conversion, beside the hub's cache so that it holds offline."""
    return snapshot.parents[1] / "conversions" / snapshot.name


def find_conversion(name: str, snapshot: Path) -> str | None:
    """Find the pull request that converts this snapshot's pytorch_model.bin to safetensors.

    Anyone can open a pull request, so only those of the hub's own account count.
    """
    from huggingface_hub import HfApi

    api = HfApi()
    repository = name.partition("@")[0]
    if (noted := conversion_note(snapshot)).exists():
        return noted.read_text(encoding="utf-8")
    try:
        for request in api.get_repo_discussions(
            repository, author=CONVERTER, discussion_type="pull_request", discussion_status="open"
        ):
            if (request.author, request.title) != (CONVERTER, CONVERSION):
                continue
            added, *earlier = api.list_repo_commits(repository, revision=request.git_reference)
            if earlier and earlier[0].commit_id == snapshot.name:
                console.say(
                    f"Taking the hub's safetensors of {name}, from pull request {request.num}"
                )
                noted.parent.mkdir(exist_ok=True)
                write_text(noted, added.commit_id)
                return added.commit_id
    except Exception as error:  # the HTTP client's errors share no class with the library's
        console.warn(f"The hub could not be asked for a conversion of {name}: {first_line(error)}")
    return None
