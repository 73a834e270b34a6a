"""The hub's own conversion of a pytorch_model.bin to safetensors, which is in a pull request."""

from pathlib import Path

from nlm_jax import console
from nlm_jax.errors import first_line
from nlm_jax.files import write_text

AUTHOR, TITLE = "SFconvertbot", "Adding `safetensors` variant of this model"


def note_for(snapshot: Path) -> Path:
    """The answer is kept beside the hub's cache of the model, so that it also holds offline."""
    return snapshot.parents[1] / "conversions" / snapshot.name


def find(name: str, snapshot: Path) -> str | None:
    """The revision that adds safetensors to the commit of this snapshot, if the hub has one.

    Anyone can open a pull request, so only those of the hub's own account count.
    """
    from huggingface_hub import HfApi

    api, repository = HfApi(), name.partition("@")[0]
    if (noted := note_for(snapshot)).exists():
        return noted.read_text(encoding="utf-8")
    try:
        for request in api.get_repo_discussions(
            repository, author=AUTHOR, discussion_type="pull_request", discussion_status="open"
        ):
            if (request.author, request.title) != (AUTHOR, TITLE):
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
