"""Files for `predict` and `embed` are read, and their results written, a part at a time."""

import csv
import datetime
import json
import tracemalloc

import numpy as np
import openpyxl
import pyarrow.parquet
import pytest

import nlm_jax
from nlm_jax.config.run import DataConfig
from nlm_jax.data.formats import delimited, json_tables, text
from nlm_jax.data.layouts import inputs
from nlm_jax.data.reading import Columns
from nlm_jax.outputs.predictions import write_predictions
from nlm_jax.tasks import task_named
from tests import helpers


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(inputs, "ROWS_AT_ONCE", 16)
    monkeypatch.setattr(text, "BLOCK", 1024)
    for module in (delimited, json_tables):
        monkeypatch.setattr(module, "HEAD", 20)


def write(path, count):
    records = [{"id": str(n), "text": f'a "film",\nno. {n}'} for n in range(count)]
    if path.suffix == ".csv":
        helpers.write_csv(path, [("id", "text"), *(record.values() for record in records)])
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    else:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    return records


def copy(source, output):
    read = inputs.Inputs(task_named("classify").input_layout, str(source), DataConfig(), Columns())
    results = ((one, {"text": one.texts[0]}) for part in read.parts() for one in part)
    write_predictions(output, results, read.reading.rows)


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_ten_times_the_rows_take_no_more_memory(suffix, tmp_path):
    source, output, peaks = tmp_path / f"in{suffix}", tmp_path / "out.csv", []
    for count in (600, 600, 6000):  # the first imports what is needed
        records = write(source, count)
        tracemalloc.start()
        copy(source, output)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]
    with output.open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.DictReader(file)) == [r | {"predicted_text": r["text"]} for r in records]


def test_a_column_that_only_the_last_record_has_is_kept(tmp_path):
    write(source := tmp_path / "in.jsonl", 50)
    source.write_text(source.read_text() + '{"text": "last", "note": "mine"}\n')
    copy(source, tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text("utf-8").splitlines()[-1] == ",last,mine,last"


def test_a_workbooks_cells_keep_their_types_and_formats(tmp_path):
    day, names = datetime.datetime(2024, 1, 2), ["text", *"abcdefg"]
    sheet = (book := openpyxl.Workbook()).active
    sheet.append(names)
    sheet.append(["a film", day, True, "12345", 1 / 3, "#N/A", datetime.time(9, 30), 10**12])
    sheet["E2"].number_format = "0.0%"
    book.save(tmp_path / "in.xlsx")

    def cells(name):
        row = openpyxl.load_workbook(tmp_path / name).active[2][: len(names)]
        return [(cell.value, cell.data_type, cell.number_format) for cell in row]

    copy(tmp_path / "in.xlsx", tmp_path / "out.xlsx")
    assert cells("out.xlsx") == cells("in.xlsx")
    copy(tmp_path / "in.xlsx", tmp_path / "out.csv")
    assert "a film,2024-01-02,true,12345," in (tmp_path / "out.csv").read_text("utf-8")


def test_a_telephone_number_stays_text_and_a_negative_number_a_number(tmp_path):
    notes = ["+44 207 946", "+15550100", "-1 555", "-2.5"]
    source = helpers.write_csv(tmp_path / "in.csv", [("text", "note"), *(("a", n) for n in notes)])
    copy(source, tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        written = [row["note"] for row in csv.DictReader(file)]
    assert written == ["'+44 207 946", "'+15550100", "'-1 555", "-2.5"]


def test_results_in_parts_are_those_of_one_call_with_one_warning(trained, tmp_path):
    texts = [text + " a" * 40 * (n % 20 == 0) for n, (text, _) in enumerate(helpers.reviews(50))]
    source = helpers.write_csv(tmp_path / "in.csv", [("text",), *zip(texts)])
    model = nlm_jax.load(trained)
    result = helpers.nlm("predict", trained, "--input", source, "--output", tmp_path / "out.json")
    assert result.stderr.count("were cut") == result.stderr.count("3 text(s) were cut") == 1
    written = json.loads((tmp_path / "out.json").read_text())
    assert [row["label"] for row in written] == [row["label"] for row in model(texts)]
    helpers.nlm("embed", trained, "--input", source, "--output", tmp_path / "out.npy")
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), model.embed(texts), atol=1e-5)


def test_rows_with_no_text_get_results_and_are_counted(trained, tmp_path):
    source = helpers.write_csv(tmp_path / "in.csv", [("id", "text"), (1, ""), (2, "a film")])
    result = helpers.nlm("predict", trained, "--input", source, "--json")
    assert (len(result.stdout.splitlines()), "1 row(s) have no text" in result.stderr) == (2, True)


def test_a_bad_row_far_down_stops_the_command_before_any_result(trained, tmp_path):
    rows = [("id", "text"), *enumerate(["a film"] * 100), (100, "a", "film")]
    source = helpers.write_csv(tmp_path / "in.csv", rows)
    result = helpers.nlm("predict", trained, "--input", source, "--json")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "line 102: the row has more cells" in result.stderr
