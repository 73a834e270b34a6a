"""`nlm predict`: from typed texts or a file to predictions, and on to an output file."""

import os
from collections.abc import Sequence
from pathlib import Path

from nlm_jax import console
from nlm_jax.api.model import Model, Prediction, paired, with_choices
from nlm_jax.api.predictors import MaskFiller
from nlm_jax.data.inputs import read_inputs
from nlm_jax.data.reading import NO_MASK, BadRow, refuse_bad_rows
from nlm_jax.data.table import Row, Table
from nlm_jax.data.writers import SUFFIXES, check_output, write_predictions

Examples = list[tuple[str, ...]]


def writes_text(model: Model) -> bool:
    return model.task in ("lm", "translate")


def can_stream(model: Model) -> bool:
    return writes_text(model) and not model._config.decode.alignments


def predict_texts(
    model: Model, texts: Sequence[str], pairs: Sequence[str], output: Path | None
) -> tuple[Examples, list[Prediction]]:
    warn_of_file_names(texts)
    if model.task == "choose":
        examples, names = with_choices(texts, pairs), [f"choice{n}" for n in range(len(pairs))]
    else:
        examples = paired(texts, pairs[0] if len(pairs) == 1 else pairs or None)
        names = ["pair"] * bool(pairs)
    rows = [Row(line, cells) for line, cells in enumerate(examples, start=1)]
    table = Table("", ("text", *names), rows)
    return examples, _predict(model, examples, [table], output)


def warn_of_file_names(texts: Sequence[str]) -> None:
    # Unlike Path.is_file, this does not raise on a text too long to be a file's name.
    if files := list(filter(os.path.isfile, texts)):
        console.warn(f"{files[0]} is taken as a text. To read that file, pass it with --input.")


def predict_file(
    model: Model, source: str, output: Path | None
) -> tuple[Examples, list[Prediction]]:
    dataset, tables = read_inputs(model.task, source, model._config.data, model._folder.columns)
    console.say(dataset.describe())
    if isinstance(filler := model._predictor, MaskFiller) and (
        bad := [e for e in dataset.examples if not filler.has_mask(e.texts)]
    ):
        refuse_bad_rows([BadRow(e.path, e.line, NO_MASK) for e in bad], skippable=False)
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
