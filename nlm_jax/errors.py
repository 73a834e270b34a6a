"""The errors that reach a user as a short message, and helpers that word them."""

import difflib
import errno
import signal
from collections.abc import Collection, Iterable, Sequence

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
LESS_MEMORY = (
    "For smaller activations, raise train.accumulate, set train.rematerialize=true or lower "
    "data.max_length. For a smaller state, raise mesh.fsdp or set train.lora_rank."
)


class NlmError(Exception):
    """An error that the user can fix. Its message says what is wrong, where, and what to do."""

    exit_code = 2


class BadText(NlmError):
    """One of several texts cannot be taken. Whoever read them from a file can name its line."""

    def __init__(self, index: int, text: str, problem: str) -> None:
        self.index = index
        self.problem = f"{excerpt(text, 40)} {problem}"
        super().__init__(f"Text {index + 1}, {excerpt(text, 40)}, {problem}")


class Unavailable(NlmError):
    """Something that is kept elsewhere cannot be had."""


class TrainingError(NlmError):
    """A run that began on good input cannot go on."""

    exit_code = 1


class Diverged(TrainingError):
    """The loss is no longer finite."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, after a checkpoint was saved."""

    def __init__(self, message: str, cause: signal.Signals) -> None:
        super().__init__(message)
        self.exit_code = 128 + cause


def listing(items: Iterable[object], most: int = 12) -> str:
    """Join items with commas, counting those past the first `most`."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Offer the known word nearest to a mistyped one, if any is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f"Did you mean {nearest[0]}?" if nearest else ""


def suggestion(word: str, known: Collection[str]) -> str:
    """Offer the nearest known word, or else all of them."""
    return did_you_mean(word, known) or f"Choose from {listing(known, 40)}."


def excerpt(text: str, width: int = 60) -> str:
    """Quote the start of a user's text on one line, with control characters escaped."""
    return repr(text if len(text) <= width else text[: width - 3] + "...")


def first_line(error: BaseException) -> str:
    """Return the first line of another library's error, to quote in ours."""
    return str(error).strip().partition("\n")[0][:200].rstrip(".")


def explained(error: OSError) -> str:
    """Give the system's reason, where it arose, and what to do."""
    where = f"{error.filename}: " if error.filename else ""
    if error.errno in NO_ROOM:
        return f"{where}{error.strerror}.\nFree some space, and run the same command again."
    return f"{where}{error.strerror or first_line(error)}.\nCheck the path and its permissions."


def excerpts(texts: Sequence[str]) -> str:
    """Quote the texts of one example, cut to share a line."""
    return "  ".join(excerpt(text, 80 // len(texts)) for text in texts)
