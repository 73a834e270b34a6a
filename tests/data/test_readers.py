import csv
import io
import json
import random
import unicodedata

import pytest

from nlm_jax import NlmError
from nlm_jax.config.run import DataConfig
from nlm_jax.data.layouts.examples import read_dataset
from tests.data.readers import input_texts, rows_of

ROWS = [
    ("A naïve, charming film", "positive"),
    ("Dull; I left early", "negative"),
    ('She said "wow" twice', "positive"),
    ("NA", "negative"),
    ("=best thing this year", "positive"),
    ("Not worth €5", "negative"),
]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]


def table(rows=ROWS, header=("text", "label"), **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n"} | dialect).writerows(
        [header, *rows] if header else rows
    )
    return buffer.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(contents, name="data.csv", kind="class", **config):
        path = tmp_path / name
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        if kind:
            return read_dataset(str(path), DataConfig(**config), kind)
        return input_texts("classify", path, **config)

    return read


TABLES = {
    "clean": table(),
    "semicolons": table(delimiter=";"),
    "pipes": table(delimiter="|"),
    "quoted tabs": table(delimiter="\t"),
    "unquoted tabs": "text\tlabel\n" + "\n".join(map("\t".join, ROWS)),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "sep line in Windows-1252": ("sep=;\r\n" + table(delimiter=";")).encode("cp1252"),
    "UTF-16": table(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "UTF-16 without a mark": table().encode("utf-16-le"),
    "byte-order mark": table().encode("utf-8-sig"),
    "CR": table(lineterminator="\r"),
    "decomposed accents": unicodedata.normalize("NFD", table()),
    "title and empty rows": "Survey,,\n,,\n"
    + table(header=(" Text", "LABEL "), lineterminator=",\n")
    + ",,\n",
    "title of two cells": "Exported,2026\n\n" + table(),
    "title like a header": "Date,2026-01-05\nAuthor,The survey team\n" + table(),
    "pandas index": table([(i, *row) for i, row in enumerate(ROWS)], ("", "text", "label")),
    "no header": table(header=None),
    "no header and label first": table([row[::-1] for row in ROWS], None, delimiter="\t"),
    "unusual names": table(header=("Rezension", "Urteil")),
    "a class as the label's name": table(header=("text", "positive")),
    "numbered by pandas": table(header=(0, 1)),
    "repeated header": table(ROWS[:3]) + table(ROWS[3:]),
    "typed labels": table([*ROWS[:4], (ROWS[4][0], "Positive "), (ROWS[5][0], " NEGATIVE.")]),
}
NUMBERED = dict(enumerate(RECORDS))
DOCUMENTS = {
    "lines": "\n\n".join(map(json.dumps, RECORDS)),
    "records": json.dumps(RECORDS, indent=1),
    "wrapped": json.dumps({"version": 1, "data": RECORDS}),
    "index": json.dumps(NUMBERED),
    "columns": json.dumps({k: {i: r[k] for i, r in NUMBERED.items()} for k in ("text", "label")}),
    "lists": json.dumps({key: [record[key] for record in RECORDS] for key in ("text", "label")}),
    "split": json.dumps({"columns": ["text", "label"], "index": list(NUMBERED), "data": ROWS}),
}


@pytest.mark.parametrize("variant", TABLES)
def test_a_table_reads_the_same_however_it_was_saved(read, variant):
    assert rows_of(read(TABLES[variant])) == ROWS


@pytest.mark.parametrize("layout", DOCUMENTS)
def test_json_reads_the_same_in_every_layout(read, layout):
    assert rows_of(read(DOCUMENTS[layout], "data.json")) == ROWS


@pytest.mark.parametrize("delimiter", "\t,;")
def test_a_bare_quote_swallows_no_rows(read, delimiter):
    rows = [
        ('"Unclosed praise', "good"),
        ("A flop", "bad"),
        ('It ends well"', "good"),
        ("Long", "bad"),
    ]
    assert rows_of(read("\n".join(map(delimiter.join, [("text", "label"), *rows])))) == rows


@pytest.mark.parametrize("delimiter", "\t,;|")
def test_whatever_the_csv_module_writes_reads_back(read, delimiter):
    generator = random.Random(0)
    pieces = ["word", "two words", '"', '""', ",", ";", "|", "\n", " ", "\u2028", "é", "007", "'"]
    for _ in range(40):
        texts = [f"a {''.join(generator.choices(pieces, k=5))} z" for _ in range(8)]
        rows = [
            (generator.choice(["", '"']) + text, generator.choice(["x", "y"])) for text in texts
        ]
        assert rows_of(read(table(rows, delimiter=delimiter))) == rows


def test_a_quote_that_could_be_read_either_way_is_not_guessed_at(read):
    contents = 'text,label\n"Yes, good",1\n"It ended 2,1\nin extra time",0\nDull,0\n'
    with pytest.raises(NlmError, match=r"(?s)line 3: a quote opens here.*--quoted"):
        read(contents)
    assert rows_of(read(contents, quoted=True))[1] == ("It ended 2,1\nin extra time", "0")


def test_a_bare_quote_in_a_ragged_row_is_an_error_not_a_long_text(read):
    contents = 'text,label\n"Great, he said,a\nawful,b\nfine,a\na screen of 15",b\nso so,a\n'
    with pytest.raises(NlmError, match="line 2: the row has more cells"):
        read(contents)


def test_unlabelled_rows_with_and_without_a_delimiter_are_not_guessed_at(read):
    with pytest.raises(NlmError, match="--delimiter none"):
        read("it cost 1,000 pounds\nfine\n", kind=None)


def test_an_empty_text_in_one_column_keeps_its_row(read):
    assert read('text\na\n""\nb\n', kind=None) == [("a",), ("",), ("b",)]


def test_lines_are_counted_through_quoted_line_breaks(read):
    dataset = read('text,label\n"one,\ntwo",a\n\nthree,b\n')
    assert [(e.texts[0], e.line) for e in dataset.examples] == [("one,\ntwo", 2), ("three", 5)]


def test_a_very_long_text_is_kept(read):
    rows = [("long, " * 50_000 + "end", "a"), ("short", "b")]
    assert rows_of(read(table(rows))) == rows


def test_labels_merge_only_where_they_are_the_same_value(read):
    labels = ["1", "1.0", "007", "7", "None", "NA"]
    dataset = read(table([("a text", label) for label in labels]))
    assert [example.label for example in dataset.examples] == ["1", "1", *labels[2:]]
    assert "'1.0' as '1'" in dataset.describe()


@pytest.mark.parametrize(
    ("name", "contents", "line", "reason"),
    [
        ("a.csv", "text,label\nok,a\nnone,\nok too,b\n", 3, "the label is empty"),
        ("a.csv", "text,label\nok,a\n,b\nok too,b\n", 3, "the text is empty"),
        ("a.csv", "text,label,\nok,a,\nwell, yes,b\nok too,b,\n", 3, "more cells"),
        ("a.jsonl", '{"text":"a","label":1}\n{"text":"b"}\n{"text":"c","label":0}', 2, "empty"),
        ("a.jsonl", '{"text":"a","label":1}\n{"text":"b\n{"text":"c","label":0}', 2, "valid JSON"),
        (
            "a.json",
            '[{"text":"a","label":1},\n\n{"text":"b","label":null},{"text":"c","label":0}]',
            3,
            "empty",
        ),
        (
            "a.jsonl",
            '{"text":"a","label":1}\n{"text":"b","label":[0,1]}\n{"text":"c","label":0}',
            2,
            "a list",
        ),
    ],
)
def test_a_bad_row_is_named_and_dropped_only_on_request(read, name, contents, line, reason):
    with pytest.raises(NlmError, match=rf"(?s){name}, line {line}: .*{reason}.*--skip-bad-rows"):
        read(contents, name)
    dataset = read(contents, name, skip_bad_rows=True)
    assert (len(dataset.examples), [row.line for row in dataset.skipped]) == (2, [line])


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (b"text,label\n", "no rows"),
        (b"PK\x03\x04rest", "xlsx"),
        (b"%PDF-1.7\n\xe2\xe3\0", "is application/pdf"),
        (("text,label\n" + "é é,a\n" * 3000).encode() + b"\xe9,b\n", "line 3002: .* in utf-8"),
        (b'[{"text": "a",\n "label" 1}]', "line 2: this is not valid JSON"),
        (b"text,category,sentiment\nfine film,a,b\n", "'category' or 'sentiment'"),
        (b"title,blurb,label\nthe one,some more words,a\n", "which column holds the text"),
        (b"index,sentence\n0,no label here\n", "no column looks like the label"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_trusted_is_refused(read, contents, message):
    with pytest.raises(NlmError, match=message):
        read(contents)


def test_columns_are_chosen_by_name_or_number(read):
    contents = "title,blurb,class\nthe one,more words,a\n"
    assert rows_of(read(contents, text=("Blurb", "1"), label="3")) == [
        ("more words", "the one", "a")
    ]
    with pytest.raises(NlmError, match=r"no column 'body'.\n.*1 'title'.*2 'blurb'.*3 'class'"):
        read(contents, text=("body",))


@pytest.mark.parametrize(
    ("cells", "decimal", "scores"),
    [
        (["4,5", "1,25", "3"], None, [4.5, 1.25, 3]),
        (["4.500", "-1e-2", ".5"], None, [4.5, -0.01, 0.5]),
        (["1.234", "2,5"], None, [1234, 2.5]),
        (["1,234", "2.5"], None, [1234, 2.5]),
        (["1,234", "2"], "comma", [1.234, 2]),
    ],
)
def test_scores_are_read_with_the_decimal_mark_that_fits_them_all(read, cells, decimal, scores):
    contents = table([("a text", cell) for cell in cells], ("text", "score"), delimiter=";")
    assert [e.label for e in read(contents, kind="score", decimal=decimal).examples] == scores


@pytest.mark.parametrize(
    ("cells", "message"),
    [(["1,234", "2"], "--decimal"), (["1.5", "2,5"], "line 3"), (["1", "nan"], "nan.*not a num")],
)
def test_doubtful_scores_are_refused(read, cells, message):
    with pytest.raises(NlmError, match=message):
        read(table([("a text", cell) for cell in cells], ("text", "score")), kind="score")


def test_a_point_that_could_mark_thousands_is_not_passed_in_silence(read):
    rows = [("a text", cell) for cell in ("1.250", "900")]
    with_semicolons = table(rows, ("text", "score"), delimiter=";")
    with pytest.raises(NlmError, match=r"line 2: the point in 1\.250 .*\n.*--decimal comma"):
        read(with_semicolons, kind="score")
    assert read(with_semicolons, kind="score", decimal="comma").examples[0].label == 1250
    with_commas = read(table(rows, ("text", "score")), kind="score")
    assert with_commas.examples[0].label == 1.25
    assert "--decimal comma" in with_commas.describe()


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("a.csv", 'Well, yes\n"No", she said\n'),
        ("a.txt", 'Well, yes\n"No", she said\n'),
        ("a.csv", 'text\nWell, yes\n"""No"", she said"\n'),
        ("a.csv", 'id,text\n1,"Well, yes"\n2,"""No"", she said"\n'),
    ],
)
def test_unlabelled_texts_keep_their_commas(read, name, contents):
    assert read(contents, name, None) == [("Well, yes",), ('"No", she said',)]


def test_a_glob_reads_its_files_in_order(tmp_path):
    (tmp_path / "b.csv").write_text(table(ROWS[3:], delimiter=";"), encoding="utf-8")
    (tmp_path / "a.csv").write_text(table(ROWS[:3]), encoding="utf-8")
    assert rows_of(read_dataset(str(tmp_path / "*.csv"), DataConfig(), "class")) == ROWS


@pytest.mark.data
@pytest.mark.parametrize(
    ("file", "rows", "columns"),
    [
        ("SST-2/train.tsv", 67_349, ("sentence", "label")),
        ("SST-2/dev.tsv", 872, ("sentence", "label")),
        ("MRPC/train.tsv", 3668, ("#1 String", "#2 String", "Quality")),
        ("MRPC/dev.tsv", 408, ("#1 String", "#2 String", "Quality")),
        ("MRPC/msr_paraphrase_test.txt", 1725, ("#1 String", "#2 String", "Quality")),
        ("CoLA/train.tsv", 8551, ("4", "2")),
        ("CoLA/dev.tsv", 1043, ("4", "2")),
        ("RTE/train.tsv", 2490, ("sentence1", "sentence2", "label")),
        ("RTE/dev.tsv", 277, ("sentence1", "sentence2", "label")),
        ("STS-B/train.tsv", 5749, ("sentence1", "sentence2", "score")),
        ("STS-B/dev.tsv", 1500, ("sentence1", "sentence2", "score")),
        ("QNLI/dev.tsv", 5463, ("question", "sentence", "label")),
        ("../glue_subsets/MNLI/train.json", 8999, ("text_a", "text_b", "label")),
        ("../glue_subsets/QQP/dev.json", 1000, ("text_a", "text_b", "label")),
    ],
)
def test_glue_reads_with_its_published_row_counts(glue, file, rows, columns):
    dataset = read_dataset(str(glue / file), DataConfig(), "score" if "STS" in file else "class")
    assert (len(dataset.examples), (*dataset.columns.text, dataset.columns.label)) == (
        rows,
        columns,
    )


def test_a_pandas_index_with_no_header_is_not_taken_for_the_score(read):
    written = "0,a fine film,4.5\n1,a dull one,1\n2,not so bad,3\n"
    assert [example.label for example in read(written, kind="score").examples] == [4.5, 1, 3]


@pytest.mark.parametrize(
    ("encoding", "rows"),
    [
        ("cp1254", [("Bu film çok güzeldi", "iyi"), ("Hiç beğenmedim, sıkıcı", "kötü")]),  # noqa: RUF001
        ("cp1250", [("Dobrý film", "dobré"), ("Příliš dlouhý děj", "špatné")]),
        ("cp1251", [("Очень хороший фильм", "да"), ("Слишком длинный", "нет")]),
        ("cp932", [("とても良い映画でした", "良い"), ("つまらなかった", "悪い")]),
    ],
)
@pytest.mark.parametrize("before", [0, 80_000])
def test_other_encodings_are_found_however_much_ascii_comes_first(read, encoding, rows, before):
    contents = table([("plain words only", "a")] * before + rows * 20)
    assert rows_of(read(contents.encode(encoding)))[before:] == rows * 20


@pytest.mark.parametrize("text", ["A naïve film", "Очень хороший фильм", "良い映画"])
def test_utf8_with_a_stray_byte_is_refused_and_not_read_as_a_code_page(read, text):
    contents = table([(text, "a"), ("a caf? scene", "b")]).encode().replace(b"?", b"\xe9")
    with pytest.raises(NlmError, match="line 3: this is not valid text in utf-8"):
        read(contents)


@pytest.mark.parametrize(
    "labels",
    [["mW", "MW"], ["x²", "x2"], ["Mb", "MB"], ["m", "M"], ["mWh", "MWh"], ["Mbps", "MBps"]],
)
def test_units_and_symbols_stay_apart(read, labels):
    assert [e.label for e in read(table([("a text", x) for x in labels])).examples] == labels


def test_the_notice_of_a_merge_names_the_key_that_stops_it(read):
    contents = table([("a text", label) for label in ("no", "no", "No", "SciFi", "scifi")])
    assert [e.label for e in read(contents).examples] == ["no"] * 3 + ["SciFi"] * 2
    assert "data.exact_labels=true" in read(contents).describe()
    assert len({e.label for e in read(contents, exact_labels=True).examples}) == 4


@pytest.mark.parametrize(
    ("kind", "last"),
    [
        ("score", "TOTAL:,15"),
        ("score", "Average,3.1"),
        ("score", "Kaikki rivit yhteensä,15"),
        ("score", "Total (5 reviews),15"),
        ("class", "Total,5"),
    ],
)
def test_a_row_that_sums_up_the_others_is_named(read, kind, last):
    contents = "text,label\n" + "".join(f"review no. {n},{n}\n" for n in (5, 2, 3, 4, 1)) + last
    with pytest.raises(NlmError, match="line 7: the row looks like a total"):
        read(contents, kind=kind)
    assert read(contents, kind=kind, skip_bad_rows=True).rows == 5
    assert read(contents, kind=kind, keep_totals=True).rows == 6


@pytest.mark.parametrize(
    "layout",
    [
        "Alle,30\n{0}{0}",
        "{0}North Total,15\n{0}South Total,15\nGrand Total,30\n",
        "{0}{0}Gesamtergebnis,30\nMittelwert,3.05\n",
    ],
)
def test_totals_are_found_wherever_a_spreadsheet_puts_them(read, layout):
    body = "".join(f"review no. {n},{n}\n" for n in (5, 2, 3, 4, 1))
    dataset = read("text,score\n" + layout.format(body), kind="score", skip_bad_rows=True)
    assert [example.label for example in dataset.examples] == [5, 2, 3, 4, 1] * 2


def test_a_review_that_says_average_is_a_review(read):
    assert read("text,score\nTotal rubbish,1\nSo so,3\nAverage,3\n", kind="score").rows == 3
    assert read("text,label\ntotal,0\nsub total,1\ntax,2\nnet,1\nsum,0\n").rows == 5
    assert read("text,score\n" + "dull,0\n" * 4 + "good,1\n" * 2 + "best,2", kind="score").rows == 7


def test_a_score_too_large_for_float32_is_named(read):
    with pytest.raises(NlmError, match=r"line 3: the score 1e\+39 is too large"):
        read("text,score\nfine,1\nhuge,1e39\n", kind="score")


def test_full_width_letters_are_a_respelling(read):
    wide = "".join(chr(ord(letter) + 0xFEE0) for letter in "good")
    dataset = read(f"text,label\na b,good\nc d,good\ne f,{wide}\ng h,bad\n")
    assert [example.label for example in dataset.examples] == ["good", "good", "good", "bad"]


def test_a_long_cell_is_read_and_the_csv_modules_limit_is_left_alone(read):
    limit = csv.field_size_limit()
    dataset = read(f'text,label\n"{"word, " * limit}",good\n"a, b",bad\n')
    assert (len(dataset.examples[0].texts[0]), csv.field_size_limit()) == (6 * limit - 1, limit)
