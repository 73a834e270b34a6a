"""JSON Lines, and the JSON layouts in which programs such as pandas write a table."""

import bisect
import itertools
import json
import json.decoder
import json.scanner
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from nlm_jax.data.limits import DEEPEST_NESTING, LONGEST_RECORD, TOO_LONG, too_deep
from nlm_jax.data.table import HEAD, Row, Table
from nlm_jax.data.text import tidy
from nlm_jax.errors import NlmError

Record = tuple[int, Any]  # a line, and what stands there: an object, if all is well
JSON_LINES = "JSON Lines"
HALF_A_PAIR = re.compile("[\ud800-\udfff]")
AS_WRITTEN: dict[str, Any] = {
    "parse_int": str,
    "parse_float": str,
    "parse_constant": lambda _: None,  # pandas writes NaN for an empty cell
    "strict": False,
}


class _Object(dict[str, Any]):
    line = 1


class _Decoder(json.JSONDecoder):
    """Keeps numbers as they were written, and the line on which each object begins."""

    def __init__(self, text: str) -> None:
        super().__init__(**AS_WRITTEN)
        line_ends = [match.start() for match in re.finditer("\n", text)]

        def parse_object(place: tuple[str, int], *rest: Any) -> tuple[_Object, int]:
            pairs, end = json.decoder.JSONObject(place, *rest)  # type: ignore[attr-defined]
            found = _Object(pairs)
            found.line = bisect.bisect_left(line_ends, place[1]) + 1
            return found, end

        self.parse_object = parse_object
        self.scan_once = json.scanner.py_make_scanner(self)  # type: ignore[attr-defined]


def read_json_table(path: str, text: str) -> Table:
    with _shallow(path):
        return records_table(path, *_records(path, text))


def json_lines(lines: Iterable[str]) -> Iterator[Record]:
    return ((number, _parse_line(line)) for number, line in enumerate(lines, 1) if line.strip())


@contextmanager
def _shallow(path: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise too_deep(path) from None


def records_table(
    path: str, records: Iterable[Record], layout: str, clean: Callable[[str], str] = tidy
) -> Table:
    flat = list(_flat(path, records, clean))
    columns = _columns_of(flat)
    return Table(path, columns, [_row(*record, columns) for record in flat], notes=[layout])


def open_records(path: str, records: Callable[[], Iterable[Record]], layout: str) -> Table:
    """They are read twice, since the last may bring a new column."""
    columns = _columns_of(_flat(path, records(), tidy))
    rows = (_row(*record, columns) for record in _flat(path, records(), tidy))
    return Table(path, columns, list(itertools.islice(rows, HEAD)), notes=[layout], rest=rows)


def _flat(path: str, records: Iterable[Record], clean: Callable[[str], str]) -> Iterator[Record]:
    with _shallow(path):
        for line, record in records:
            if _is_deeper(record, DEEPEST_NESTING):
                raise too_deep(path)
            yield line, dict(_flatten(record, clean)) if isinstance(record, dict) else None


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    inside = value.values() if isinstance(value, dict) else value
    return not levels or any(_is_deeper(v, levels - 1) for v in inside if not isinstance(v, str))


def _columns_of(flat: Iterable[Record]) -> tuple[str, ...]:
    names = dict.fromkeys(name for _, cells in flat for name in cells or ())
    return tuple(itertools.filterfalse(HALF_A_PAIR.search, names))


def _records(path: str, text: str) -> tuple[list[Record], str]:
    try:
        return _document_records(_Decoder(text).decode(text)), "JSON"
    except json.JSONDecodeError as error:
        numbered = enumerate(text.split("\n"), start=1)
        lines = [(number, line.strip()) for number, line in numbered if line.strip()]
        whole_objects = sum(line[0] == "{" and line[-1] == "}" for _, line in lines)
        if lines[0][1][0] == "[" or len(lines) == 1 or whole_objects < len(lines) / 2:
            why = f"{error.msg.removesuffix(' at')} at character {error.colno:,}"
            raise NlmError(
                f"{path}, line {error.lineno}: this is not valid JSON ({why}).\n"
                "Mend it, or write one object on each line."
            ) from error
    return [(number, _parse_line(line)) for number, line in lines], JSON_LINES


def _parse_line(line: str) -> Any:
    try:
        return json.loads(line, **AS_WRITTEN)
    except json.JSONDecodeError:
        return None


def _document_records(document: Any) -> list[Record]:
    if isinstance(document, list):
        return [(getattr(item, "line", 1), item) for item in document]
    if not isinstance(document, _Object):
        return [(1, document)]
    values = list(document.values())
    if all(isinstance(value, dict) for value in values) and all(map(str.isdigit, document)):
        return _document_records(values)  # {"0": {"text": ...}, "1": ...}
    if questions := _squad_records(document):
        return questions
    wrapped = [v for v in values if isinstance(v, list) and v and isinstance(v[0], dict)]
    if len(wrapped) == 1:
        return _document_records(wrapped[0])  # {"data": [{"text": ...}, ...]}
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        names = list(map(str, document["columns"]))  # {"columns": [...], "data": [[...], ...]}
        return [(document.line, _named(names, row)) for row in document["data"]]
    if values and all(isinstance(value, list | dict) for value in values):
        return _keyed_records(document)
    return [(document.line, document)]


def _squad_records(document: _Object) -> list[Record]:
    """One for each question, if they are nested in paragraphs of articles, as in SQuAD."""
    try:
        return [
            (asked.line, {"title": article.get("title"), "context": part.get("context")} | asked)
            for article in document["data"]
            for part in article["paragraphs"]
            for asked in part["qas"]
        ]
    except (KeyError, TypeError, AttributeError):
        return []


def _named(names: list[str], row: Any) -> dict[str, Any] | None:
    fits = isinstance(row, list) and len(row) == len(names)
    return dict(zip(names, row, strict=True)) if fits else None


def _keyed_records(document: _Object) -> list[Record]:
    """An object of columns, each a list or keyed by row number; or else an object of rows."""
    columns = {
        name: cells if isinstance(cells, dict) else {str(i): cell for i, cell in enumerate(cells)}
        for name, cells in document.items()
    }
    keys = dict.fromkeys(key for cells in columns.values() for key in cells)
    if not all(map(str.isdigit, keys)):
        return _document_records(list(document.values()))
    return [(document.line, {n: cells.get(key) for n, cells in columns.items()}) for key in keys]


def _flatten(
    record: dict[str, Any], clean: Callable[[str], str], prefix: str = ""
) -> Iterator[tuple[str, str]]:
    """Each value as text. A nested object's keys are joined by dots, as in `review.text`."""
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _flatten(value, clean, f"{prefix}{name}.")
        elif isinstance(value, str):
            yield tidy(prefix + name), clean(value)
        else:
            yield (
                tidy(prefix + name),
                "" if value is None else json.dumps(value, ensure_ascii=False),
            )


def _row(line: int, cells: dict[str, str] | None, columns: tuple[str, ...]) -> Row:
    if cells is None:
        return Row(line, (), "the row is not a valid JSON object")
    if sum(map(len, cells.values())) > LONGEST_RECORD:
        return Row(line, (), TOO_LONG)
    if any(map(HALF_A_PAIR.search, itertools.chain(cells, cells.values()))):
        return Row(line, (), "the row is not valid Unicode, as with half of a \\u surrogate pair")
    return Row(line, tuple(cells.get(name, "") for name in columns))
