"""`nlm predict`: from typed texts or a file to predictions, and on to an output file."""

import dataclasses
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nlm_jax import console
from nlm_jax.api.model import Model, Prediction, paired
from nlm_jax.config.settings import apply
from nlm_jax.data.columns import choose_columns
from nlm_jax.data.examples import to_dataset
from nlm_jax.data.names import OF_TRANSLATIONS, name_key
from nlm_jax.data.sources import read_tables
from nlm_jax.data.table import Row, Table
from nlm_jax.data.writers import SUFFIXES, check_output, write_predictions
from nlm_jax.errors import NlmError

Examples = list[tuple[str, ...]]


def writes_text(model: Model) -> bool:
    return model.task in ("lm", "translate")


def predict_texts(
    model: Model, texts: Sequence[str], pairs: Sequence[str], output: Path | None
) -> tuple[Examples, list[Prediction]]:
    warn_of_file_names(texts)
    examples = paired(texts, pairs[0] if len(pairs) == 1 else pairs or None)
    rows = [Row(line, cells) for line, cells in enumerate(examples, start=1)]
    table = Table("", ("text", "pair") if pairs else ("text",), rows)
    return examples, _predict(model, examples, [table], output)


def warn_of_file_names(texts: Sequence[str]) -> None:
    # Unlike Path.is_file, this does not raise on a text too long to be a file's name.
    if files := list(filter(os.path.isfile, texts)):
        console.warn(f"{files[0]} is taken as a text. To read that file, pass it with --input.")


def predict_file(
    model: Model, source: str, output: Path | None
) -> tuple[Examples, list[Prediction]]:
    config = apply(model._config, {"data.skip_bad_rows": False}).data  # each row gets a result
    usual, translates = model._folder.columns, model.task == "translate"
    headings = {name_key(name) for name in usual.text if not name.isdigit()}
    headings |= OF_TRANSLATIONS if translates else set()
    tables = read_tables(
        source, config, labelled=False, headings=headings, prompts=writes_text(model)
    )
    if translates and not config.text and len(tables[0].columns) == 2:
        with suppress(NlmError):  # unless one is a row number, they are a source and its target
            (index,), _ = choose_columns(tables[0], config, "target", usual)
            config = dataclasses.replace(config, text=(str(index + 1),))
    dataset = to_dataset(source, tables, config, None, usual)
    console.say(dataset.describe())
    examples = [example.texts for example in dataset.examples]
    return examples, _predict(model, examples, tables, output)


def _predict(
    model: Model, examples: Examples, tables: Sequence[Table], output: Path | None
) -> list[Prediction]:
    if output:
        check_output(output, tables, [*SUFFIXES, *[".txt"] * writes_text(model)])
    predictions = model._predictor.predict(examples, model._config)
    if output:
        write_predictions(output, tables, predictions)
    return predictions
