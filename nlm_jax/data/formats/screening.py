"""Rows of a labelled table that are no examples: rejected or unlabelled ones, and totals."""

import dataclasses
import math
import re
from collections.abc import Collection

from nlm_jax.config.run import DataConfig
from nlm_jax.data.formats import names
from nlm_jax.data.formats.json_tables import UNLABELLED
from nlm_jax.data.formats.values import label_key, parse_list, parse_number
from nlm_jax.data.reading import A_SUMMARY, Row, Table
from nlm_jax.errors import NlmError

UNUSED = ("ignore", "reject")  # Prodigy's answers, besides accept
OF_THE_LOSS = ("label", "weight", "loss", "train")  # of a record or a message
YES_OR_NO = {"true", "false", "1", "0", ""}
LABELS = set().union(*names.CLASS, *names.SCORE, {"accept", "spans", "completion", "response"})
TOTAL = r"(grand |sub-? ?)?totals?|sum|summe|gesamt\w*|totale|totaal|suma|итого|合计|合計"
MEAN = r"average|avg|mean|median|count"


def as_annotated(table: Table, config: DataConfig) -> Table:
    """Keep, drop or relabel each row by what Label Studio or Prodigy says of it."""
    if UNLABELLED in table.columns:
        return table.mapped(lambda row: row._replace(problem=table.record(row)[UNLABELLED] or None))
    labelled = config.label or config.label_columns or LABELS & {*map(str.lower, table.columns)}
    if not labelled or "answer" not in table.columns or config.label == "answer":
        return table
    if not (verdicts := {*table.values(table.columns.index("answer"))}) <= {"accept", "", *UNUSED}:
        return table
    label = next((name for name in ("accept", "label") if name in table.columns), "answer")
    values = set(table.values(at := table.columns.index(label)))
    is_yes_or_no = label == "label" and len(values) == 1 and "reject" in verdicts
    is_one_choice = label == "accept" and not any((parse_list(v) or [])[1:] for v in values)

    def relabelled(row: Row) -> Row:
        cell = row.cells[at]
        cell = "".join(map(str, parse_list(cell) or [])) if is_one_choice else cell
        cell = f"not {cell}" if table.record(row)["answer"] == "reject" else cell
        return row._replace(cells=(*row.cells[:at], cell, *row.cells[at + 1 :]))

    unused = UNUSED[:1] if is_yes_or_no else UNUSED
    kept = [row for row in table.rows if table.record(row).get("answer") not in unused]
    note = f"{len(table.rows) - len(kept):,} row(s) whose answer is {' or '.join(unused)} left out"
    kept = kept or [row._replace(problem="the answer is not accept") for row in table.rows]
    table = dataclasses.replace(table, rows=kept, notes=[*table.notes, note])
    return table.mapped(relabelled, ("label" if n == "accept" else n for n in table.columns))


def is_marked_wrong(record: dict[str, str]) -> bool:
    """Tell whether a field says not to learn the reply, as `label` does in KTO's files."""
    cells = {name.lower(): cell for name, cell in record.items()}
    return any(label_key(cells.get(name, "")) in ("false", "0") for name in OF_THE_LOSS)


def without_wrong_replies(table: Table, pair: Collection[int], notes: list[str]) -> Table:
    """Leave out the rows that a further column, of yes and no, marks as not belonging together."""
    for at, name in enumerate(table.columns):
        if at in pair or name.lower() not in OF_THE_LOSS:
            continue
        if name.lower() != "weight" and not {*map(label_key, table.values(at))} <= YES_OR_NO:
            continue
        kept = [r for r in table.rows if r.problem or not is_marked_wrong({name: r.cells[at]})]
        if not kept:
            raise NlmError(f"{table.path}: every row's {name} is false or 0.\nGive right pairs.")
        if left_out := len(table.rows) - len(kept):
            notes.append(f"left out {left_out:,} row(s) whose {name} is false or 0")
        table = dataclasses.replace(table, rows=kept)
    return table


def with_summaries_marked(table: Table, label: int) -> Table:
    """Mark totals, which say so or add up, and exceed every label. Mark the means below them."""
    rows = [row for row in table.rows if not row.problem]
    cells = table.values(label)
    words = [next(filter(None, row.cells), "").rstrip(" :").casefold() for row in rows]
    values = [parse_number(cell) or parse_number(cell, "comma") or 0 for cell in cells]
    says = [len(word.split()) < 5 and re.search(rf"\b({TOTAL})\b", word) for word in words]
    plain = [0 if named else value for named, value in zip(says, values, strict=True)]
    top = max(plain, default=0)
    last = range(len(rows))[-3:]
    times = {at: 1 if re.fullmatch(TOTAL, words[at]) else 2 for at, s in enumerate(says) if s}
    found = {at for at in times if values[at] > times[at] * top}
    for at in (0, *last) if len(rows) > 5 else ():
        others = plain[:at] or plain[1:]
        if values[at] > 2 * max(others) > 0 and math.isclose(values[at], sum(others)):
            found.add(at)
    for at in last:
        is_below = at > 1 and at - 1 in found and len(words[at].split()) < 3
        is_named = is_below or re.fullmatch(f"{TOTAL}|{MEAN}", words[at])
        if values[at] and is_named and (cells.count(cells[at]) == 1 or values[at] == at):
            found.add(at)
    marked = {rows[at] for at in found}
    return table.mapped(lambda row: row._replace(problem=A_SUMMARY) if row in marked else row)
