"""`nlm embed`: from typed texts or a file to vectors, and on to an output file."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nlm_jax import console
from nlm_jax.api.model import Model
from nlm_jax.api.prediction import warn_of_file_names
from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.data.examples import to_dataset
from nlm_jax.data.sources import read_tables
from nlm_jax.data.table import Table
from nlm_jax.data.text import checked_texts
from nlm_jax.data.writers import check_output, write_predictions
from nlm_jax.errors import NlmError
from nlm_jax.files import atomically
from nlm_jax.hub.sentence_settings import SentenceSettings


def embed_texts(
    model: Model, texts: Sequence[str], source: str | None, output: Path | None
) -> tuple[Sequence[str], list[dict[str, Any]]]:
    """The texts, typed or of a `source`, each with its `embedding` and, unpooled, its `tokens`."""
    warn_of_file_names(checked_texts(texts))
    texts, tables = _read(model, source) if source else (texts, [])
    by_token = model._config.embed.pooling == "none"
    if output:
        check_output(output, tables, [".jsonl", ".json", *[".npy"] * (not by_token)])
    vectors, encoded = model._embed(texts, model._config)
    folder = model._folder
    is_stated = folder.sentence_settings != SentenceSettings() or model._config.embed.pooling
    if isinstance(folder.config.network, TransformerConfig) and not is_stated:
        console.say(f"No pooling was found for {folder.name}, so its tokens are averaged.")
    records: list[dict[str, Any]] = [{"embedding": vector} for vector in vectors]
    if by_token:
        for record, ids in zip(records, np.split(encoded.ids, encoded.offsets[1:]), strict=True):
            record["tokens"] = model.tokenizer.tokens(ids.tolist())
    if output and output.suffix.lower() == ".npy":
        with atomically(output) as draft, draft.open("wb") as file:
            np.save(file, np.array(vectors))
    elif output:
        write_predictions(output, tables, records)
    return texts, records


def _read(model: Model, source: str) -> tuple[list[str], list[Table]]:
    config = dataclasses.replace(model._config.data, skip_bad_rows=False)  # each row gets a result
    tables = read_tables(source, config, labelled=False, prompts=True)
    dataset = to_dataset(source, tables, config, None)
    if len(dataset.columns.text) > 1:
        raise NlmError(f"{source} has a pair of texts in each row.\nChoose one column with --text.")
    console.say(dataset.describe())
    return [example.texts[0] for example in dataset.examples], tables
