"""Sizes that no real data set has, past which a file is refused before it fills the memory."""

from pathlib import Path

from nlm_jax.errors import NlmError

LONGEST_RECORD = 2**24  # characters: five times War and Peace
DEEPEST_NESTING = 64  # of JSON's objects and lists
ALWAYS_UNPACKED = 2**27  # bytes
MOST_EXPANSION = 100  # beyond those. Text packs to about a third, and a table to a tenth
MOST_CELLS = 20_000_000  # in a workbook, with the empty ones up to each row's last

TOO_LONG = f"the record is over the limit of {LONGEST_RECORD:,} characters"


def too_deep(path: str) -> NlmError:
    return NlmError(
        f"{path} is nested too deeply: over {DEEPEST_NESTING} levels.\nGive one flat object a row."
    )


def check_unpacked(path: Path, packed: int, unpacked: int) -> None:
    if unpacked > max(ALWAYS_UNPACKED, MOST_EXPANSION * packed):
        raise NlmError(
            f"{path} unpacks to over {ALWAYS_UNPACKED >> 20} MiB and {MOST_EXPANSION} times its "
            "size, which is the limit.\nIf you trust it, unpack it or save it as CSV."
        )
