"""Texts that belong together, such as a query, its passage, and passages that do not answer it."""

import re
from typing import Any

from nlm_jax.config.run import DataConfig
from nlm_jax.data.formats import names
from nlm_jax.data.formats.names import name_key
from nlm_jax.data.formats.text import tidy
from nlm_jax.data.formats.values import is_number, parse_list
from nlm_jax.data.layouts.examples import Dataset, dataset_of
from nlm_jax.data.reading import BadRow, Columns, Table
from nlm_jax.errors import NlmError

QUERIES = ("anchor", "query", "question")
PASSAGES = ["positive", "pos", "positives", "positivepassages", "positivectxs", "answer"]
PASSAGES += ["passage", "document", "context"]
HEADINGS = names.OF_TRANSLATIONS | {*QUERIES, *PASSAGES}
NEGATIVES = re.compile(r"(hard)?neg(ative)?(s|passages|ctxs)?\d*(text)?")
LABELS = set[str]().union(*names.CLASS) - {"target"}
MOST_NEGATIVES = 8  # of a row, since a step encodes them all


def read_matches(
    source: str, tables: list[Table], config: DataConfig, usual: Columns | None
) -> Dataset:
    """Read examples whose texts are a query, one of its passages, and any hard negatives."""
    keys = set(map(name_key, tables[0].columns))
    by_role = [(query, passage) for query in QUERIES for passage in PASSAGES]
    known = (usual or Columns()).text, *names.PAIRS, *by_role
    pair = next((p for p in known if len(p) == 2 and {*map(name_key, p)} <= keys), None)
    dataset = dataset_of(source, tables, config, "target", pair and Columns(pair[:1], pair[1]))
    second = dataset.columns.label or ""
    if not (config.text or config.label) and name_key(second) in LABELS:
        raise NlmError(
            f"{source} has labels in {second!r}, and no second text.\nUse classify or, "
            "if each label is a text to be matched, name both columns with --text."
        )
    negatives = _negatives(tables, (*dataset.columns.text, second))
    examples = []
    for example in dataset.examples:
        wrong = negatives.get((example.path, example.line, example.texts[0], example.label), [])
        queries, passages = _texts_in(example.texts[0]), _texts_in(example.label)
        if not (queries and passages):
            dataset.skipped.append(BadRow(example.path, example.line, "a list holds no text"))
        texts = ((q, p, *wrong[:MOST_NEGATIVES]) for q in queries for p in passages)
        examples += [example._replace(texts=some, label=None) for some in texts]
    if most := max(map(len, negatives.values()), default=0):
        which = f"the first {MOST_NEGATIVES} of " if most > MOST_NEGATIVES else ""
        dataset.notes.append(f"hard negatives: {which}up to {most:,} in a row")
    dataset.examples = examples
    dataset.columns = Columns((*dataset.columns.text, second))
    dataset.close(config.skip_bad_rows)
    return dataset


def _negatives(tables: list[Table], pair: tuple[str, ...]) -> dict[tuple[Any, ...], list[str]]:
    """Map each row's place and pair to its negatives. A JSON file may have just one line."""
    found = {}
    for table in tables:
        named = (n for n in table.columns if NEGATIVES.fullmatch(name_key(n)) and n not in pair)
        columns = sorted(named, key=lambda name: "hard" not in name.lower())
        for row in (row for row in table.rows if columns and not row.problem):
            record = table.record(row)
            texts = [text for name in columns for text in _texts_in(record[name])]
            texts = [text for text in texts if not is_number(text)]  # Those are scores or ids.
            found[table.path, row.line, *map(record.get, pair)] = texts
    return found


def _texts_in(cell: str) -> list[str]:
    """Return the texts of a list, or the cell itself. "[1]" is a text."""
    items = parse_list(cell) if re.match(r"""\[\s*["'{\]]""", cell) else None
    if items is None:
        return [cell] if cell else []
    texts = (item.get("text") if isinstance(item, dict) else item for item in items)
    return [text for text in (tidy(str(text or "")) for text in texts) if text]
