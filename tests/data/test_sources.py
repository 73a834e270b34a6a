"""Parquet, workbooks, gzip, class folders, tensorflow-datasets and the hub."""

import gzip
import json
import re
import subprocess
import sys
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from nlm_jax import NlmError
from nlm_jax.config.experiment_files import read_experiment
from nlm_jax.config.run import DataConfig
from nlm_jax.data.layouts.corpus import read_corpus
from tests import helpers
from tests.data.readers import rows
from tests.stand_in_hub import serving

ROWS = [
    ("A fine café", "positive"),
    ("NA", "negative"),
    ("007", "positive"),
    ("Dull, dull", "negative"),
]
TSV = "sentence\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS)


def documents(source):
    return [passage.text for passage in read_corpus(str(source), DataConfig()).passages()]


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, cells in sheets.items():
        sheet = book.create_sheet(name)
        for row in cells:
            sheet.append(row)
    book.save(path)
    return path


def test_a_note_beside_a_sheets_table_is_named(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", Data=[("text", "label"), *ROWS, (*ROWS[0], None, 1)])
    with pytest.raises(NlmError, match=r"line 6: a cell is to the right.*\nClear that cell"):
        rows(path)


def test_gzip_is_read_as_what_it_holds(tmp_path):
    (tmp_path / "a.tsv.gz").write_bytes(packed := gzip.compress(TSV.encode("utf-16")))
    (tmp_path / "book.txt.gz").write_bytes(packed)
    assert rows(tmp_path / "a.tsv.gz") == ROWS
    assert documents(tmp_path / "a.tsv.gz") == [text for text, _ in ROWS]
    assert documents(tmp_path / "book.txt.gz") == [TSV]
    (tmp_path / "a.tsv.gz").write_bytes(packed[:-12])
    with pytest.raises(NlmError, match="cut off"):
        rows(tmp_path / "a.tsv.gz")


def test_parquet_gives_its_label_names_and_an_unlabelled_row_is_a_bad_row(tmp_path):
    features = {"label": {"names": ["negative", "positive"], "_type": "ClassLabel"}}
    table = pyarrow.table(
        {"text": [*(text for text, _ in ROWS), "more"], "label": [1, 0, 1, 0, -1]},
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )
    pyarrow.parquet.write_table(table, path := tmp_path / "train-00000", row_group_size=2)
    with pytest.raises(NlmError, match="line 5: the label is empty"):
        rows(path)
    assert rows(path, skip_bad_rows=True) == ROWS
    assert documents(path) == table["text"].to_pylist()
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(NlmError, match="cut off"):
        rows(path)


def test_parquet_scores_keep_their_values_and_nan_is_empty(tmp_path):
    table = pyarrow.table({"text": ["a", "b", "c"], "score": [1.25, 1e-7, float("nan")]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert rows(tmp_path / "a.parquet", "score", skip_bad_rows=True) == [("a", 1.25), ("b", 1e-7)]


@pytest.mark.parametrize(
    "above", [[], [("text", "label")], [("Reviews",), (), ("Text", "Label", None)]]
)
def test_a_workbook_reads_as_its_table(above, tmp_path):
    longer = [(f"{text} is what I say", label) for text, label in ROWS]
    assert rows(write_workbook(tmp_path / "a.xlsx", Data=above + longer)) == longer


def test_a_workbook_with_several_sheets_needs_one_named(tmp_path):
    scores = [("text", "score"), ("007", 4.5), (), ("one_x000D_\ntwo", 3), ("bad",)]
    path = write_workbook(tmp_path / "a.xlsx", Scores=scores, Notes=[("Read me",)])
    with pytest.raises(NlmError, match="several sheets: 'Scores', 'Notes'"):
        rows(path)
    with pytest.raises(NlmError, match="line 5: the label is empty"):
        rows(path, "score", sheet="Scores")
    assert rows(path, "score", sheet="Scores", skip_bad_rows=True) == [
        ("007", 4.5),
        ("one\ntwo", 3),
    ]


def test_a_zip_archive_is_not_taken_for_a_workbook(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.tsv", TSV)
    with pytest.raises(NlmError, match="Unpack it"):
        rows(tmp_path / "a.zip")


def test_a_folder_for_each_class(tmp_path):
    for number, (text, label) in enumerate(ROWS):
        (tmp_path / "train" / label).mkdir(parents=True, exist_ok=True)
        (tmp_path / f"train/{label}/{number}.txt").write_text(text + "\n", encoding="utf-8")
    (tmp_path / "train/positive/.DS_Store").write_bytes(b"\0\1")
    (tmp_path / "train/README").write_text("About the data")
    assert sorted(rows(tmp_path / "train")) == sorted(ROWS)
    with pytest.raises(NlmError, match=r"holds the classes, such as .*train"):
        rows(tmp_path)
    (tmp_path / "train/negative/blank.txt").touch()
    with pytest.raises(NlmError, match=r"blank\.txt is empty"):
        rows(tmp_path / "train")


@pytest.fixture
def glue_download(tmp_path, monkeypatch):
    """TFDS's own GLUE builder, with a folder in place of what it would download."""
    import tensorflow_datasets as tfds

    (tmp_path / "SST-2").mkdir()
    numbered = TSV.replace("positive", "1").replace("negative", "0")
    for name, text in {
        "train": numbered,
        "dev": numbered,
        "test": "index\tsentence\n0\tno label\n",
    }.items():
        (tmp_path / f"SST-2/{name}.tsv").write_text(text, encoding="utf-8")
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path / "prepared"))

    def replace_with(download):
        monkeypatch.setattr(tfds.download.DownloadManager, "download_and_extract", download)

    replace_with(lambda *_: tmp_path)
    return replace_with


def test_tfds_prepares_once_and_reads_names_and_slices_without_tensorflow(glue_download):
    result = helpers.nlm("data", "classify", "tfds:glue/sst2:train", "--json")
    assert json.loads(result.stdout)["labels"] == {"negative": 2, "positive": 2}
    glue_download(None)
    whole = rows("tfds:glue/sst2:train")
    assert sorted(whole) == sorted(ROWS)
    assert rows("tfds:glue/sst2:2.0.0:train[25%:75%]") == whole[1:3]
    assert documents("tfds:glue/sst2:test") == ["no label"]
    with pytest.raises(NlmError, match="the label is empty"):
        rows("tfds:glue/sst2:test")
    with pytest.raises(NlmError, match=r"The splits are .*validation"):
        rows("tfds:glue/sst2:dev")
    assert "tensorflow" not in sys.modules


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("tfds:glue/sst2:train", "could not be downloaded and prepared .*404"),
        ("tfds:glue/sst2", "names no split"),
        ("tfds:gluu/sst2:train", "is not in tensorflow-datasets"),
        ("tfds:glue/sst3:train", "sst3"),
    ],
)
def test_a_dead_link_or_a_wrong_name_in_tfds_gets_a_clear_error(source, message, glue_download):
    def dead(*_):
        raise ConnectionError("HTTP code: 404")

    glue_download(dead)
    with pytest.raises(NlmError, match=message):
        rows(source)


def test_files_of_a_data_set_on_the_hub_are_read_and_then_read_offline(tmp_path):
    def data(path):
        command = [*helpers.NLM, "data", "classify", f"hf://datasets/{path}", "--json"]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    files = dict.fromkeys(["data/train-0.tsv", "data/train-1.tsv", "data/test.tsv"], TSV.encode())
    with serving("owner/reviews", files, tmp_path) as environment:
        assert json.loads(data("owner/reviews/data/train-*.tsv").stdout)["rows"] == 8
        assert not list(tmp_path.rglob("test.tsv"))
        assert "has no file data/dev.tsv" in data("owner/reviews/data/dev.tsv").stderr
        assert "is not a data set" in data("owner/other/a.tsv").stderr
    assert json.loads(data("owner/reviews/data/train-0.tsv").stdout)["rows"] == 4


def test_an_experiment_leaves_a_source_that_is_not_a_path_as_it_is(tmp_path):
    sources = "tfds:glue/sst2:train", "hf://datasets/owner/name/a.csv"
    (tmp_path / "a.toml").write_text(
        'task = "classify"\ndata.train = "{}"\ndata.eval = "{}"'.format(*sources)
    )
    data = read_experiment(tmp_path / "a.toml", tmp_path).data
    assert (data.train, data.eval) == sources


def test_a_formula_gives_its_result_or_else_its_text(tmp_path):
    cells = [("text", "label"), ("=best of the year", "yes"), ("=A", "yes"), ("=B", "no")]
    with (
        zipfile.ZipFile(write_workbook(tmp_path / "a.xlsx", Data=cells)) as written,
        zipfile.ZipFile(tmp_path / "b.xlsx", "w") as calculated,
    ):
        for name in written.namelist():
            xml = written.read(name).decode()
            for formula, result in (("A", "fine"), ("B", "")):
                xml = re.sub(
                    f"><f>{formula}</f>.*?</c>",
                    f' t="str"><f>{formula}</f><v>{result}</v></c>',
                    xml,
                )
            calculated.writestr(name, xml)
    assert rows(tmp_path / "b.xlsx", skip_bad_rows=True) == [cells[1], ("fine", "yes")]


def test_an_error_cell_is_not_a_class(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", Data=[("text", "label"), *ROWS, ("lost", "#N/A")])
    with pytest.raises(NlmError, match="line 6: the label is empty"):
        rows(path)


def test_parquet_columns_that_are_not_used_do_no_harm(tmp_path):
    times = pyarrow.array([1], pyarrow.timestamp("ns"))
    table = pyarrow.table({"text": ["PAR1"], "label": [2], "at": times, "image": [b"\xff\xd8"]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    (tmp_path / "a.csv").write_text("PAR1,text,label\nx,PAR1,2\n")
    assert rows(tmp_path / "a.parquet") == rows(tmp_path / "a.csv") == [("PAR1", "2")]


def test_folders_of_tables_are_not_taken_for_classes(tmp_path):
    for split in ("train", "test"):
        (tmp_path / split).mkdir()
        (tmp_path / split / "data.tsv").write_text(TSV, encoding="utf-8")
    with pytest.raises(NlmError, match="is a table"):
        rows(tmp_path)


@pytest.mark.parametrize("indent", [None, 2])
def test_a_corpus_may_be_a_json_list_that_is_named_as_lines(tmp_path, indent):
    (path := tmp_path / "a.jsonl").write_text(json.dumps([{"text": "one"}] * 2, indent=indent))
    assert [p.text for p in read_corpus(str(path), DataConfig()).passages()] == ["one", "one"]
