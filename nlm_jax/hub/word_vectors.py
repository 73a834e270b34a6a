"""A file in the word2vec text format, with a word and its numbers on each line, as a model."""

import hashlib
import re
from functools import partial
from pathlib import Path

import numpy as np
from jaxtyping import Float

from nlm_jax import console
from nlm_jax.config.architecture import Word2VecConfig
from nlm_jax.data.formats.text import TextFile, composed
from nlm_jax.errors import NlmError, excerpt
from nlm_jax.files import cached_folder
from nlm_jax.hub.model_config import FolderConfig
from nlm_jax.hub.saving import write_model
from nlm_jax.tokenizers.training import FIRST_WORD, SPECIALS, tokenizer_of


def read_vectors(path: Path) -> dict[str, Float[np.ndarray, " width"]]:
    """Read a file whose first line counts the words and the width, or has none, as GloVe's."""
    found = dict[str, np.ndarray]()
    count = None
    width = rows = 0
    for line, text in enumerate(TextFile(path), start=1):
        cells = text.replace("\t", " ").rstrip(" ").split(" ")
        if line == 1 and re.fullmatch(r"\d{1,12} \d{1,12}", " ".join(cells)):
            count, width = map(int, cells)
        elif text.strip():
            width = width or len(cells) - 1
            rows += 1
            while len(cells) > width + 1 and _vector(cells[:2], 1) is None:  # GloVe's ". . ."
                cells[:2] = [" ".join(cells[:2])]
            if (vector := _vector(cells, width)) is None:
                raise NlmError(
                    f"{path}, line {line}: {excerpt(text, 40)} is not a word and "
                    f"{width or 'some'} numbers.\nGive a model folder, or word vectors as text."
                )
            found.setdefault(composed(cells[0]), vector)
    found = {word: vector for word, vector in found.items() if word not in SPECIALS.values()}
    if len(found) < 2 or count not in (None, rows):
        raise NlmError(
            f"{path} has {len(found):,} word vector(s), and should have {count or 'two or more'}.\n"
            "Copy or download it again."
        )
    return found


def _vector(cells: list[str], width: int) -> np.ndarray | None:
    try:
        vector = np.array(cells[1:], np.float32)
    except ValueError:
        return None
    return vector if 0 < width == len(vector) and np.isfinite(vector).all() else None


def as_model_folder(path: Path) -> Path:
    """Return a folder in the cache that has the file's vectors as a model. It is made just once."""
    with path.open("rb") as file:
        name = hashlib.file_digest(file, "sha256").hexdigest()[:32]
    return cached_folder("vectors", name, Path.is_dir, partial(_convert, path))


def _convert(path: Path, folder: Path) -> None:
    with console.spinner("Reading the word vectors"):
        vectors = read_vectors(path)
    table = np.pad(np.array([*vectors.values()]), ((FIRST_WORD, 0), (0, 0)))
    shape = Word2VecConfig(vocab_size=len(table), width=table.shape[1])
    config = FolderConfig.describing(shape, "encoder").with_head("word2vec", ()).as_saved()
    tokenizer_of(vectors).save(folder)
    write_model(folder, config, {"encoder.words": table}, "float32")
