"""Questions whose answers are spans of a context: SQuAD's JSON, or a record for each question."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from nlm_jax.config.run import DataConfig, Source
from nlm_jax.data.formats import names
from nlm_jax.data.formats.locations import only
from nlm_jax.data.formats.sources import open_tables
from nlm_jax.data.formats.text import composed, tidy, verbatim
from nlm_jax.data.formats.values import parse_list
from nlm_jax.data.layouts.columns import find_column, named_column
from nlm_jax.data.layouts.examples import Dataset, Example
from nlm_jax.data.reading import EMPTY_TEXT, MISPLACED_ANSWER, NO_ANSWER, BadRow, Row, Table
from nlm_jax.errors import NlmError

HEADINGS = set().union(*names.QUESTION, *names.CONTEXT, *names.ANSWER, *names.ANSWER_START)
NOT_IN_CONTEXT = "the answer is not in the context"
# The hub's `answers`, as pandas writes them into a table's cell.
PRINTED = re.compile(r"{'text': [^[]*(\[.*\])[^]]*, 'answer_start': [^[]*(\[.*\])[^]]*}", re.DOTALL)


class Answer(NamedTuple):
    text: str
    start: int  # in characters of the context


def read_questions(source: Source, config: DataConfig) -> Dataset:
    """Read examples whose texts are a question and its context, labelled with all the answers."""
    dataset = Dataset(only(source))
    tables = open_tables(dataset.source, config, labelled=True, headings=HEADINGS)
    for table in map(Table.whole, tables):
        question, context = question_columns(table, config)
        text = named_column(table, config.label, names.ANSWER, "--label")
        start = find_column(table, names.ANSWER_START)
        chosen = [repr(table.columns[index]) for index in (question, context, text)]
        dataset.notes += [
            ", ".join(table.notes),
            "question: column {}; context: {}; answer: {}".format(*chosen),
        ]
        for row in table.rows:
            found = row.problem or _answers(row, question, context, text, start)
            if isinstance(found, str):
                where = find_column(table, [{"id"}])  # SQuAD's own files are one line long
                name = "" if row.problem or where is None else f"id {row.cells[where]}"
                dataset.skipped.append(BadRow(table.path, row.line, found, name))
            else:
                texts = row.cells[question], row.cells[context]
                dataset.examples.append(Example(texts, found, table.path, row.line))
    dataset.close(config.skip_bad_rows)
    return dataset


def question_columns(table: Table, config: DataConfig) -> tuple[int, int]:
    if len(config.text) not in (0, 2):
        raise NlmError("A question has a context.\nGive --text twice: QUESTION, then CONTEXT.")
    question, context = config.text or (None, None)
    flag = "--text QUESTION --text CONTEXT"
    return (
        named_column(table, question, names.QUESTION, flag),
        named_column(table, context, names.CONTEXT, flag),
    )


def _answers(
    row: Row, question: int, context: int, text: int, start: int | None
) -> tuple[Answer, ...] | str:
    """Return a row's answers, or what is wrong with it."""
    if not (row.cells[question] and row.cells[context]):
        return EMPTY_TEXT
    offsets = "" if start is None else row.cells[start]
    stated = list(_stated(row.cells[text], offsets, row.cells[context]))
    if not any(answer.strip() for answer, _ in stated):
        return NO_ANSWER
    answers = [_placed(row.cells[context], answer, at) for answer, at in stated if answer.strip()]
    if None in answers:
        return MISPLACED_ANSWER if any(at for _, at in stated) else NOT_IN_CONTEXT
    return tuple(filter(None, answers))


def _stated(texts: str, starts: str, context: str) -> Iterator[tuple[str, str]]:
    """Yield each answer and any offset: from two lists, a list of objects, or two cells."""
    if printed := PRINTED.fullmatch(texts):
        texts, starts = printed.groups()
    items: list[Any] | None = parse_list(texts)
    offsets = parse_list(starts)
    if items is None or (items and texts in context):  # as "[1]" may be
        items = [verbatim(texts)]
    if offsets is None and starts:
        offsets = [starts]
    for number, item in enumerate(items):
        if isinstance(item, dict):
            yield str(item.get("text") or ""), str(item.get("answer_start") or "")
        elif offsets is None:
            yield str(item or ""), ""
        else:
            yield str(item or ""), str(offsets[number] or "") if number < len(offsets) else "none"


def _placed(context: str, answer: str, offset: str) -> Answer | None:
    """Find an answer in the tidied context: at its offset, or else where it first occurs."""
    text = tidy(answer)
    written = verbatim(context)
    if not offset:
        whole = re.search(rf"(?<!\w){re.escape(text)}(?!\w)", context)  # not the 12 of 1912
        at = whole.start() if whole else context.find(text)
        return Answer(text, at) if at >= 0 else None
    if not (number := re.fullmatch(r"(\d{1,12})(\.0)?", offset)):
        return None
    at = int(number[1]) + len(answer) - len(answer.lstrip())
    spaces = len(written) - len(written.lstrip())
    # Accents may have been taken apart since the offsets were counted. Reading drops each CR.
    befores = written[:at], written.replace("\n", "\r\n")[:at].replace("\r", "")
    places = *(len(composed(before.lstrip())) for before in befores), at - spaces
    return next(
        (Answer(text, at) for at in places if at >= 0 and context.startswith(text, at)), None
    )
