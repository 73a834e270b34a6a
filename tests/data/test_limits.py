"""Files past the limits are refused by a process that has little memory."""

import gzip
import json
import subprocess
import sys
import zipfile

import openpyxl
import pyarrow.parquet
import pytest

from nlm_jax.data.formats.json_tables import DEEPEST_NESTING
from nlm_jax.data.reading import LONGEST_RECORD
from tests import helpers

HEADER = b"text,label\nfine,yes\n"
CAPPED = """
import resource, sys
from nlm_jax.cli import main
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
main()
"""


def nested(levels):
    return f'{{"text": "a", "label": "b", "more": {"[" * (levels - 1)}{"]" * (levels - 1)}}}\n' * 2


def packed_rows(path):
    path.write_bytes(
        gzip.compress(b"\xef\xbb\xbf" + HEADER) + gzip.compress(b"a,b\n" * 2**22) * 200
    )


def packed_sheet(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", b" " * (2**27 + 1))


def far_cells(path):
    book = openpyxl.Workbook()
    for row in range(1, 2000):
        book.active.cell(row, 16_384, "a")
    book.save(path)


def repeated_value(path):
    column = pyarrow.DictionaryArray.from_arrays([0] * 100_000, ["a" * 100_000])
    pyarrow.parquet.write_table(pyarrow.table({"text": column}), path, store_schema=False)


FILES = {
    "line.csv": (
        lambda p: p.write_bytes(HEADER + b"a" * (LONGEST_RECORD + 1)),
        "line 3: the record",
    ),
    "word.conll": (
        lambda p: p.write_bytes(b"Ann B-PER\n" + b"a" * LONGEST_RECORD + b" O"),
        "line 2: the record",
    ),
    "quote.csv": (
        lambda p: p.write_bytes(HEADER + b'"' + (b"a" * 2**16 + b",no\n") * 300),
        "line 3: a quote opens here, and does not close",
    ),
    "deep.jsonl": (lambda p: p.write_text(nested(DEEPEST_NESTING + 1)), "over 64 levels"),
    "deeper.json": (lambda p: p.write_text("[" * 10**6), "over 64 levels"),
    "rows.csv.gz": (packed_rows, "100 times its size"),
    "packed.xlsx": (packed_sheet, "100 times its size"),
    "wide.xlsx": (far_cells, "20,000,000 cells"),
    "repeated.parquet": (repeated_value, "100 times its size"),
}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on a process's memory")
@pytest.mark.parametrize("name", FILES)
def test_a_file_past_a_limit_is_refused_within_a_gigabyte(name, tmp_path):
    write, message = FILES[name]
    write(path := tmp_path / name)
    task = "tag" if path.suffix == ".conll" else "classify"
    command = [sys.executable, "-c", CAPPED, "data", task, path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr


def test_files_just_within_the_limits_are_read(tmp_path):
    (tmp_path / "a.jsonl").write_text(nested(DEEPEST_NESTING))
    (tmp_path / "a.csv").write_bytes(HEADER + b'"' + b"a" * (LONGEST_RECORD - 5) + b'",no\n')
    for name in ("a.jsonl", "a.csv"):
        printed = helpers.nlm("data", "classify", tmp_path / name, "--json").stdout
        assert json.loads(printed)["rows"] == 2
