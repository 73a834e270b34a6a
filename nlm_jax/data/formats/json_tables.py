"""JSON Lines, and the JSON layouts in which pandas, Label Studio and others write a table."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from nlm_jax.data.formats.text import TextFile, tidy
from nlm_jax.data.formats.values import Literal, Nested
from nlm_jax.data.reading import HEAD, LONGEST_RECORD, TOO_LONG, Row, Table
from nlm_jax.errors import NlmError

Record = tuple[int, Any]  # a line, and what stands there: an object, if all is well
HALF_A_PAIR = re.compile("[\ud800-\udfff]")
RARE_FIELDS = "rare fields"
DEEPEST_NESTING = 64  # of objects and lists
CHOICES = "choices"  # Label Studio's short exports write several labels as {"choices": [...]}.
UNLABELLED = "unlabelled because"


class _Object(dict[str, Any]):
    line = 1


def _parsed(path: str, text: str, **hooks: Any) -> Any:
    """Parse JSON, with numbers as they were written. NaN is how pandas writes an empty cell."""
    hooks |= {"parse_int": Literal, "parse_float": Literal, "parse_constant": lambda _: None}
    try:
        return json.loads(text, strict=False, **hooks)
    except RecursionError:
        raise _too_deep(path) from None


def _too_deep(path: str) -> NlmError:
    return NlmError(
        f"{path} is nested too deeply: over {DEEPEST_NESTING} levels.\nGive one flat object a row."
    )


def json_lines(file: TextFile) -> Iterator[Record]:
    for number, line in enumerate(file, 1):
        try:
            yield number, _parsed(str(file.path), line)
        except json.JSONDecodeError:
            if line.strip():
                yield number, None


def document_records(file: TextFile) -> list[Record]:
    lines = _opening_lines(text := "".join(file.blocks()))

    def placed(pairs: list[tuple[str, Any]]) -> _Object:
        (found := _Object(pairs)).line = next(lines)
        return found

    try:
        records = _rows_in(_parsed(str(file.path), text, object_pairs_hook=placed))
    except json.JSONDecodeError as error:
        why = f"{error.msg.removesuffix(' at')} at character {error.colno:,}"
        raise NlmError(
            f"{file.path}, line {error.lineno}: this is not valid JSON ({why}).\n"
            "Mend it, or write one object on each line."
        ) from error
    plain = _label_studio_records(records) or records
    return [(getattr(record, "line", 1), new) for record, new in zip(records, plain, strict=True)]


def _opening_lines(text: str) -> Iterator[int]:
    """Yield the line on which each object opens, in the order in which they close."""
    line = 1
    opened = list[int]()
    for mark in re.finditer(r'(?s)"(?:[^"\\]++|\\.)*+"|[{}\n]', text):
        line += mark[0].count("\n")
        if mark[0] == "{":
            opened.append(line)
        elif mark[0] == "}":
            yield opened.pop()


def _rows_in(document: Any) -> list[Any]:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if questions := _squad_questions(document):
        return questions
    values = list(document.values())
    wrapped = [v for v in values if isinstance(v, list) and v and isinstance(v[0], dict)]
    if len(wrapped) == 1 and "text" not in document:
        return wrapped[0]  # {"data": [{"text": ...}, ...]}
    names, data = document.get("columns"), document.get("data")
    if isinstance(names, list) and isinstance(data, list):
        rows = (row if isinstance(row, list) else [] for row in data)
        return [len(r) == len(names) and dict(zip(map(str, names), r, strict=True)) for r in rows]
    if not (values and all(isinstance(value, list | dict) for value in values)):
        return [document]
    # An object of columns, each a list or keyed by row number; or else an object of rows.
    columns = [v if isinstance(v, dict) else {str(i): c for i, c in enumerate(v)} for v in values]
    keys = dict.fromkeys(key for cells in columns for key in cells)
    if not all(map(str.isdigit, keys)):
        return values
    return [{n: cells.get(k) for n, cells in zip(document, columns, strict=True)} for k in keys]


def _squad_questions(document: dict[str, Any]) -> list[Any]:
    """Return the questions that SQuAD nests in the paragraphs of articles, if any."""
    try:
        parts = [(article, part) for article in document["data"] for part in article["paragraphs"]]
        for article, part in parts:
            for asked in part["qas"]:
                asked |= {"title": article.get("title"), "context": part.get("context")}
        return [asked for _, part in parts for asked in part["qas"]]
    except (KeyError, TypeError, AttributeError):
        return []


def open_records(
    path: str,
    records: Callable[[], Iterable[Record]],
    layout: str,
    clean: Callable[[str], str] = tidy,
) -> Table:
    """Open records as a table. Many are read twice, since the last may bring a new column."""

    def flat(some: Iterable[Record]) -> Iterator[tuple[int, dict[str, str] | None]]:
        for line, record in some:
            if _is_deeper(record, DEEPEST_NESTING):
                raise _too_deep(path)
            yield line, dict(_flatten(record, clean)) if isinstance(record, dict) else None

    rest = flat(records())
    head = list(itertools.islice(rest, HEAD))
    counts = Counter(name for _, cells in itertools.chain(head, rest) for name in cells or ())
    # Were each key of a map such as {"user7": 1} a column, memory would be quadratic in the rows.
    least = max(counts.values()) / 100 if len(counts) > 100 else 0
    names = dict.fromkeys(n if count > least else RARE_FIELDS for n, count in counts.items())
    columns = dict.fromkeys(itertools.filterfalse(HALF_A_PAIR.search, names), "")
    if len(head) == HEAD:
        rest = flat(itertools.islice(records(), HEAD, None))
    rows = [_row(*record, columns) for record in head]
    return Table(path, tuple(columns), rows, notes=[layout], rest=(_row(*r, columns) for r in rest))


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    inside = value.values() if isinstance(value, dict) else value
    return not levels or any(_is_deeper(v, levels - 1) for v in inside if not isinstance(v, str))


def _flatten(
    record: dict[str, Any], clean: Callable[[str], str], prefix: str = ""
) -> Iterator[tuple[str, str]]:
    """Yield each value as text. Nested objects' keys are joined by dots, as in `review.text`."""
    for name, value in record.items():
        if isinstance(value, dict) and list(value) != [CHOICES]:
            yield from _flatten(value, clean, f"{prefix}{name}.")
        elif isinstance(value, str | None):
            yield tidy(prefix + name), clean(str(value or ""))
        else:
            (cell := Nested(json.dumps(value, ensure_ascii=False))).value = value
            yield tidy(prefix + name), cell


def _row(line: int, cells: dict[str, str] | None, empty: dict[str, str]) -> Row:
    if cells is None:
        return Row(line, (), "the row is not a valid JSON object")
    if sum(map(len, cells.values())) > LONGEST_RECORD:
        return Row(line, (), TOO_LONG)
    if any(map(HALF_A_PAIR.search, itertools.chain(cells, cells.values()))):
        return Row(line, (), "the row is not valid Unicode, as with half of a \\u surrogate pair")
    if rare := {name: cells.pop(name) for name in list(cells) if name not in empty}:
        cells[RARE_FIELDS] = json.dumps(rare, ensure_ascii=False)
    return Row(line, tuple((empty | cells).values()))


def _label_studio_records(tasks: list[Any]) -> list[dict[str, Any]]:
    """Join each task's data and annotation, or return nothing for any other layout.

    A project's only question becomes `label`.
    """
    try:
        answers = [_distinct_answers(task["annotations"]) for task in tasks]
        # A label in the data was imported with it, and the annotation is to replace that.
        records = [{k: v for k, v in task["data"].items() if k != "label"} for task in tasks]
    except (KeyError, TypeError, AttributeError):
        return []
    questions = dict.fromkeys(name for found in answers for one in found for name in one)
    for question in questions:
        values = [found[0].get(question, []) if len(found) == 1 else [] for found in answers]
        is_single = not any(v[1:] or isinstance(v[0], dict) for v in values if v)
        for record, value in zip(records, values, strict=True):
            name = question if len(questions) > 1 else "label"
            record[name] = next(iter(value), None) if is_single else value
    for record, annotations in zip(records, answers, strict=True):
        if len(annotations) != 1:
            record[UNLABELLED] = (
                "the annotations disagree" if annotations else "the task is not annotated"
            )
    return records


def _distinct_answers(annotations: list[dict[str, Any]]) -> list[dict[str, list[Any]]]:
    done = [one for one in annotations if not one.get("was_cancelled")]
    found = []
    for annotation in [one for one in done if one.get("ground_truth")] or done:
        answer: dict[str, list[Any]] = {}
        for result in filter(lambda result: "from_name" in result, annotation["result"]):
            value = result["value"]
            given = [value] if "start" in value else value.get(result["type"], [])
            given = given if isinstance(given, list) else [given]
            answer[result["from_name"]] = sorted(
                answer.get(result["from_name"], []) + given, key=str
            )
        if answer not in found:
            found.append(answer)
    return found
