"""Text that has been tokenised already: arrays in .npy and .bin files, and records of input_ids."""

import hashlib
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nlm_jax.config.architecture import IGNORED
from nlm_jax.data.batching.token_cache import TokenFile
from nlm_jax.data.formats.values import parse_list
from nlm_jax.data.reading import Reading
from nlm_jax.errors import NlmError, first_line
from nlm_jax.files import remembered

SUFFIXES = (".npy", ".bin")
COLUMN = "input_ids"
NOT_IDS = "input_ids is not a list of whole numbers, with any masks and labels to match"
LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
LARGEST = 2**25  # far above any vocabulary
MOST_HELD_OUT = 250_000  # tokens, which are about as many as a text's held-out characters give
LLM_C = {20240520: "<u2", 20240801: "<u4"}  # by the first of the 256 integers of its header


@dataclass
class TokenArrays(Reading):
    """An array of one axis is a stream, and each row of a matrix is a document."""

    files: list[TokenFile] = field(default_factory=list)
    largest_id: int = 0
    fingerprint: str = ""
    has_chats = False
    has_ids = True

    @property
    def whole(self) -> range:
        return range(sum(file.size for file in self.files))

    def amount(self) -> str:
        return f"{len(self.whole):,} token ids, up to {self.largest_id:,}, in {self.rows:,} row(s)"

    def split(self, share: float) -> tuple[range, range]:
        """Return the tokens to train on, and the last `share` of them to hold out."""
        size = len(self.whole)
        cut = max(int((1 - share) * size), size - MOST_HELD_OUT)
        return range(cut), range(cut, size)

    def within(self, span: range) -> list[TokenFile]:
        """Cut a stream where the span is. A row goes whole to the span in which it ends."""
        found = []
        before = 0
        for file in self.files:
            first, last = np.clip([span.start - before, span.stop - before], 0, file.size).tolist()
            before += file.size
            row = 1 if len(file.lengths) == 1 else int(file.lengths[0])
            lengths = file.lengths[first // row : last // row]
            lengths = np.array([last - first]) if len(file.lengths) == 1 else lengths
            if lengths.sum():
                found.append(file.part(first // row * row, lengths))
        return found


def read_arrays(source: str, paths: list[Path]) -> TokenArrays:
    files = [_open_npy(p) if p.suffix.lower() == ".npy" else _open_bin(p) for p in paths]
    surveys = [remembered([file.path], "ids", partial(_survey, file)) for file in files]
    return TokenArrays(
        source,
        rows=sum(len(file.lengths) for file in files),
        notes=[f"token ids of type {np.dtype(file.dtype).name}" for file in files],
        files=files,
        largest_id=max(largest for largest, _ in surveys),
        fingerprint=hashlib.sha256(repr(surveys).encode()).hexdigest(),
    )


def _open_npy(path: Path) -> TokenFile:
    try:
        ids = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise NlmError(
            f"{path} is not a whole NumPy array of numbers ({first_line(error)}).\n"
            "Save the ids with np.save, as one array of integers."
        ) from error
    if ids.dtype.kind not in "iu" or ids.ndim not in (1, 2) or not ids.flags.c_contiguous:
        order = ", by columns" if np.isfortran(ids) else ""
        raise NlmError(
            f"{path} holds {ids.dtype} in the shape {ids.shape}{order}."
            "\nGive integers: in one stream, or in a C-ordered matrix with a document in each row."
        )
    rows, length = (1, *ids.shape)[-2:]
    return TokenFile(path, ids.dtype, np.full(rows, length), ids.offset)


def _open_bin(path: Path) -> TokenFile:
    """Open raw ids. The file does not state their width, but a wide id's high half is tiny."""
    with path.open("rb") as file:
        head = file.read(2**20)
    dtype = LLM_C.get(int.from_bytes(head[:4], "little"))
    offset = 1024 if dtype else 0
    size = path.stat().st_size - offset
    for half, wide in () if dtype else (("<u2", "<u4"), ("<u4", "<u8")):
        pairs = np.frombuffer(head[: len(head) // 8 * 8], half).reshape(-1, 2)
        low, high = pairs.max(0, initial=0).tolist()
        if dtype in (None, half):
            dtype = wide if high * 256 < low else half
    if size < 0 or size % np.dtype(dtype).itemsize:
        raise NlmError(
            f"{path} is not a whole number of {np.dtype(dtype).name} token ids.\n"
            "Copy it again if it is cut off. Or save the ids as .npy, which states their type."
        )
    return TokenFile(path, dtype, np.array([size // np.dtype(dtype).itemsize]), offset)


def _survey(file: TokenFile) -> tuple[int, str]:
    """Return the largest id, and a digest that does not depend on how the ids are stored."""
    if not file.size:
        raise NlmError(f"{file.path} is empty.\nGive a file with token ids in it.")
    digest = hashlib.sha256(str(len(file.lengths)).encode())
    largest = 0
    for ids in file.blocks():
        largest = max(largest, int(ids.max()))
        if ids.min() < 0 or largest >= LARGEST:
            raise NlmError(
                f"{file.path} holds {min(ids.min(), 0) or largest}, which is no token id.\n"
                "Give ids without padding, or records of input_ids with an attention_mask."
            )
        digest.update(ids.astype("<u4").tobytes())
    return largest, digest.hexdigest()


def ids_of(record: dict[str, str]) -> dict[str, list[int]] | None:
    """Return a record's ids without their padding, and any labels, or None if they are unfit."""
    try:
        cells = (record.get(name, "") for name in (COLUMN, "attention_mask", "labels", *LOSS_MASKS))
        ids, mask, labels, *of_loss = ([*map(_whole, parse_list(cell) or ())] for cell in cells)
    except (ValueError, TypeError):
        return None
    if not (ids and min(ids) >= 0 and max(ids) < LARGEST):
        return None
    mask = mask or [1] * len(ids)
    labels = labels or ids
    if {len(cells) for cells in (mask, labels, *of_loss) if cells} != {len(ids)} or not any(mask):
        return None
    for flags in filter(None, of_loss):
        labels = [label if flag else IGNORED for label, flag in zip(labels, flags, strict=True)]
    kept = [(i, label) for i, label, real in zip(ids, labels, mask, strict=True) if real]
    if any(label not in (i, IGNORED) for i, label in kept):
        return None
    ids, labels = map(list, zip(*kept, strict=True))
    return {COLUMN: ids} if labels == ids else {COLUMN: ids, "labels": labels}


def _whole(item: Any) -> int:
    """Parse an integer. A table library writes 24 as 24.0 in a column with a missing value."""
    item = {"true": 1, "false": 0}.get(item, item)
    return int(item.removesuffix(".0") if isinstance(item, str) else item)
