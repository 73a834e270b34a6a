"""Rows of a labelled table that are no examples: rejected or unlabelled ones, and totals."""

import dataclasses
import math
import re

from nlm_jax.config.run import DataConfig
from nlm_jax.data.label_studio import UNLABELLED
from nlm_jax.data.table import Row, Table
from nlm_jax.data.values import parse_list, parse_number

A_SUMMARY = "the row looks like a total of the others"
VERDICTS = {"accept", "reject", "ignore", ""}
TOTAL = r"(grand |sub-? ?)?totals?|sum|summe|gesamt|totale|totaal|suma|合计|合計"
MEAN = r"average|avg|mean|median|count"


def as_annotated(table: Table, config: DataConfig) -> Table:
    """By what Label Studio and Prodigy say of each row."""
    if UNLABELLED in table.columns:
        return table.mapped(lambda row: row._replace(problem=table.record(row)[UNLABELLED] or None))
    label = next((name for name in ("accept", "label", "spans") if name in table.columns), None)
    if not label or "answer" not in table.columns or config.label == "answer":
        return table
    if not (verdicts := {*table.values(table.columns.index("answer"))}) <= VERDICTS:
        return table
    values = set(table.values(at := table.columns.index(label)))
    is_yes_or_no = label == "label" and len(values) == 1 and "reject" in verdicts
    is_one_choice = label == "accept" and not any((parse_list(v) or [])[1:] for v in values)

    def relabelled(row: Row) -> Row:
        cell = (
            "".join(map(str, parse_list(row.cells[at]) or [])) if is_one_choice else row.cells[at]
        )
        cell = f"not {cell}" if table.record(row)["answer"] == "reject" else cell
        return row._replace(cells=(*row.cells[:at], cell, *row.cells[at + 1 :]))

    unused = ("ignore",) if is_yes_or_no else ("ignore", "reject")
    kept = [row for row in table.rows if table.record(row).get("answer") not in unused]
    note = f"{len(table.rows) - len(kept):,} row(s) whose answer is {' or '.join(unused)} left out"
    kept = kept or [row._replace(problem="the answer is not accept") for row in table.rows]
    table = dataclasses.replace(table, rows=kept, notes=[*table.notes, note])
    names = ("label" if name == "accept" else name for name in table.columns)
    return table.mapped(relabelled, names)


def with_summaries_marked(table: Table, label: int) -> Table:
    """A spreadsheet's last rows may say Total or Average, or hold the sum under any other word."""
    cells, last = table.values(label), {row.line for row in table.rows[-3:]}
    *others, final = [parse_number(cell) or parse_number(cell, "comma") or 0 for cell in cells] or [
        0
    ]
    is_sum = len(others) > 3 and final > max(others) > 0 and math.isclose(final, sum(others))

    def marked(row: Row) -> Row:
        word, value = next(filter(None, row.cells), "").rstrip(" :").casefold(), row.cells[label]
        is_total = re.fullmatch(TOTAL, word) and (row.line in last or word.startswith("sub"))
        is_mean = row.line in last and re.fullmatch(MEAN, word) and cells.count(value) == 1
        adds_up = is_sum and row is table.rows[-1] and len(word.split()) < 3
        is_summary = adds_up or ((is_total or is_mean) and re.match(r"\W*\d", value))
        return row._replace(problem=A_SUMMARY) if is_summary else row

    return table.mapped(marked)
