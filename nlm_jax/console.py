"""Messages for a person. They go to stderr, which leaves stdout to results."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console

# Markup and emoji codes are off because messages quote the user's own texts.
stderr = Console(stderr=True, markup=False, emoji=False, highlight=False)
_counts: ContextVar[dict[str, int] | None] = ContextVar("counts", default=None)


def say(message: str) -> None:
    stderr.print(message, soft_wrap=True)


def warn(message: str) -> None:
    stderr.print(f"Warning: {message}", style="yellow", soft_wrap=True)


def warn_of(count: int, what: str) -> None:
    """Of so many things, if any. Within `adding_up`, each kind has one warning, at the end."""
    if (counts := _counts.get()) is not None:
        counts[what] = counts.get(what, 0) + int(count)
    elif count:
        warn(f"{count:,} {what}")


@contextmanager
def adding_up() -> Iterator[None]:
    counts: dict[str, int] = {}
    outside = _counts.set(counts)
    try:
        yield
    finally:
        _counts.reset(outside)
    for what, count in counts.items():
        warn_of(count, what)


def visible(token: str) -> str:
    """A space as _, as the lecture writes it, and a control character as its escape."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in token).replace(" ", "_")


def keep_quiet() -> None:
    """The first host says how the run goes. This one says only why it stops."""
    stderr.quiet = True


def is_quiet() -> bool:
    return stderr.quiet


def last_words(message: str) -> None:
    stderr.quiet = False
    say(message)
