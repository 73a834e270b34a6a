"""The readers of tags, answers, choices and several labels."""

import json
import unicodedata

import pyarrow
import pyarrow.parquet
import pytest

from nlm_jax import NlmError
from nlm_jax.config.run import DataConfig
from nlm_jax.tasks import task_named
from tests import helpers
from tests.data.readers import entities, input_texts


@pytest.fixture
def read(tmp_path):
    def read(task, text, name="data.txt", **config):
        (tmp_path / name).write_text(text, encoding="utf-8", newline="")
        return task_named(task).read(str(tmp_path / name), DataConfig(**config), None)

    return read


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


WORDS = [["Zoë", "Ray", "Bo", "left", "New", "York", "City"], ["#", "go", ",", "Oslo"]]
NAMES = [[("Zoë Ray", "PER"), ("Bo", "PER"), ("New York City", "LOC")], [("Oslo", "LOC")]]
SCHEMES = {
    "IOB1": ["I-PER I-PER B-PER O I-LOC I-LOC I-LOC", "O O O I-LOC"],
    "IOB2": ["B-PER I-PER B-PER O B-LOC I-LOC I-LOC", "O O O B-LOC"],
    "BIOES": ["B-PER E-PER S-PER O B-LOC I-LOC E-LOC", "O O O S-LOC"],
    "BILOU": ["B-PER L-PER U-PER O B-LOC I-LOC L-LOC", "O O O U-LOC"],
}
TAGS = [tags.split() for tags in SCHEMES["IOB2"]]


def conll(tags=TAGS, line="{word} {tag}"):
    return "\n".join(
        "".join(
            line.format(word=word, tag=tag, n=n) + "\n"
            for n, (word, tag) in enumerate(zip(*both, strict=True), start=1)
        )
        for both in zip(WORDS, tags, strict=True)
    )


RECORDS = [{"tokens": words, "ner_tags": tags} for words, tags in zip(WORDS, TAGS, strict=True)]
TAGGED = {
    **{f"{name}.txt": conll([t.split() for t in tags]) for name, tags in SCHEMES.items()},
    "conll2003": "-DOCSTART- -X- O O\n\n" + conll(line="{word} NN I-NP {tag}"),
    "windows.tsv": "\ufeff" + conll(line="{word}\t{tag}").replace("\n", "\r\n"),
    "header.tsv": "Tag\tWord\n" + conll(line="{tag}\t{word}"),
    "numbered.conll": "# sent_id = 1\n" + conll(line="{n}\t{word}\t{tag}\t_"),
    "tag-first.tsv": "# id: 1\n" + conll(line="{tag}\t{word}"),
    "lower.txt": conll([[tag[0].lower() + tag[1:] for tag in tags] for tags in TAGS]),
    "decomposed.txt": unicodedata.normalize("NFD", conll()),
    "lists.jsonl": json_lines(RECORDS),
    "cases.txt": conll().replace("Oslo B-LOC", "Oslo B-loc"),
    **{
        name: mark.join(["Sentence #", "Word", "Tag\n"])
        + "".join(
            f"{n if at == 0 or mark != ',' else ''}{mark}{quote}{word}{quote}{mark}{tags[at]}\n"
            for n, (words, tags) in enumerate(zip(WORDS, TAGS, strict=True))
            for at, word in enumerate(words)
        )
        for name, mark, quote in (("rows.csv", ",", '"'), ("rows.tsv", "\t", ""))
    },
    "pandas.csv": "tokens,tags\n"
    + "".join('"{tokens}","{ner_tags}"\n'.format(**r) for r in RECORDS),
    "numpy.csv": "tokens,tags\n"
    + "".join('"{tokens}","{ner_tags}"\n'.format(**r).replace("', '", "' '") for r in RECORDS),
    "spaces.tsv": "sentence\ttags\n"
    + "".join(f"{' '.join(r['tokens'])}\t{' '.join(r['ner_tags'])}\n" for r in RECORDS),
}


@pytest.mark.parametrize("name", TAGGED)
def test_entities_are_the_same_in_every_scheme_and_layout(read, name, tmp_path):
    assert entities(read("tag", TAGGED[name], name)) == NAMES
    assert input_texts("tag", tmp_path / name) == [(" ".join(words),) for words in WORDS]


@pytest.mark.parametrize("line", ["{word}", "{word} NN", "{n}\t{word}" + "\t_" * 8])
def test_conll_columns_need_no_entity_tags_to_be_predicted_for(line, tmp_path):
    (tmp_path / "a").write_text(conll(line=line), "utf-8")
    assert input_texts("tag", tmp_path / "a") == [(" ".join(words),) for words in WORDS]


def test_a_column_that_was_named_in_training_is_read_again(read, tmp_path):
    trained = read("tag", conll(line="{word} {tag} B-NP"), label="2")
    assert (
        entities(task_named("tag").read(str(tmp_path / "data.txt"), DataConfig(), trained.columns))
        == NAMES
    )


def test_bare_names_are_runs_beside_an_o_and_single_words_without(read):
    assert entities(read("tag", "New LOC\nYork LOC\nis O\n")) == [[("New York", "LOC")]]
    assert entities(read("tag", "tea NN\ncup NN\n")) == [[("tea", "NN"), ("cup", "NN")]]


@pytest.mark.parametrize(
    ("text", "line", "reason"),
    [
        (conll() + "\nHere O\nalone\n", 15, "does not have a word and its tags"),
        (conll() + "\nRome LOC\n", 14, "'LOC' is not O, and has no prefix"),
        (json_lines([*RECORDS, {"tokens": ["a", "b"], "ner_tags": ["O"]}]), 3, "one tag for each"),
        (json_lines([*RECORDS, {"tokens": ["a", "b"], "ner_tags": [0, 3]}]), 3, "are numbers"),
    ],
)
def test_tags_that_do_not_fit_are_refused_or_skipped_with_their_line(read, text, line, reason):
    with pytest.raises(NlmError, match=f"line {line}: .*{reason}"):
        read("tag", text)
    dataset = read("tag", text, skip_bad_rows=True)
    assert (entities(dataset), [row.line for row in dataset.skipped]) == (NAMES, [line])


def test_a_table_with_a_word_in_each_row_is_not_read_as_sentences(read):
    with pytest.raises(NlmError, match="one word in each row"):
        read("tag", "text,tag\nOslo,B-LOC\nis,O\n", "words.csv")


def test_parquet_gives_its_numbered_tags_their_names(tmp_path):
    known = sorted({tag for tags in TAGS for tag in tags})
    table = pyarrow.table({"tokens": WORDS, "ner_tags": [list(map(known.index, t)) for t in TAGS]})
    info = {"info": {"features": {"ner_tags": {"feature": {"names": known}}}}}
    table = table.replace_schema_metadata({"huggingface": json.dumps(info)})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert (
        entities(task_named("tag").read(str(tmp_path / "a.parquet"), DataConfig(), None)) == NAMES
    )


CONTEXT = "  Zoe\u0308 met Bo, and Bo met Al. "  # spaces and a loose accent shift the offsets
SECOND_BO = CONTEXT.rindex("Bo")


def squad(*starts):
    answers = ([{"text": "Bo", "answer_start": start}] * (start is not None) for start in starts)
    qas = [{"id": f"q{n}", "question": "Who?", "answers": a} for n, a in enumerate(answers)]
    return json.dumps({"data": [{"title": "t", "paragraphs": [{"context": CONTEXT, "qas": qas}]}]})


ASKED = {"question": "Who?", "context": CONTEXT}
QUESTIONS = {
    "squad.json": squad(SECOND_BO),
    "hub.jsonl": json_lines(
        2 * [ASKED | {"answers": {"text": ["Bo"], "answer_start": [SECOND_BO]}}]
    ),
    "pandas.csv": f'question,context,answers\nWho?,"{CONTEXT}",'
    f"\"{{'text': array(['Bo'], dtype=object), 'answer_start': array([{SECOND_BO}])}}\"\n",
    "flat.csv": f'context,question,answer,answer_start\n"{CONTEXT}",Who?,Bo,{SECOND_BO}\n',
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_an_answers_offset_follows_the_tidying_of_its_context(read, name, tmp_path):
    example = read("answer", QUESTIONS[name], name).examples[0]
    assert example.texts == ("Who?", "Zoë met Bo, and Bo met Al.")
    assert example.label == (("Bo", 16),)
    assert input_texts("answer", tmp_path / name)[0][1] == CONTEXT


def test_an_answer_with_no_offset_is_where_it_first_occurs(read):
    text = json_lines(ASKED | {"answer": answer} for answer in ("Bo", "Cy"))
    dataset = read("answer", text, skip_bad_rows=True)
    assert [e.label for e in dataset.examples] == [(("Bo", 8),)]
    assert dataset.skipped[0][1:3] == (2, "the answer is not in the context")
    text = "question,context,answer\nWho?,In 1912 [1] came 12,12\nWho?,In 1912 [1],[1]\n"
    assert [e.label for e in read("answer", text).examples] == [(("12", 17),), (("[1]", 8),)]


def test_a_misplaced_or_missing_answer_is_named_by_line_and_id(read):
    text = squad(SECOND_BO, SECOND_BO + 3, None)
    with pytest.raises(NlmError, match=r"line 1 \(id q1\): the answer is not at its offset"):
        read("answer", text)
    skipped = read("answer", text, skip_bad_rows=True).skipped
    assert [(row.name, row.reason[-9:]) for row in skipped] == [
        ("id q1", "ts offset"),
        ("id q2", "no answer"),
    ]


CHOSEN = [
    (("It rains.", "She runs.", "She melts."), 0),
    (("It is late.", "He flies.", "He naps."), 1),
]
CHOICES = {
    "swag.csv": ",startphrase,sent1,sent2,ending0,ending1,label\n"
    "0,It rains. She,It rains.,She,runs.,melts.,0\n"
    "1,It is late. He,It is late.,He,flies.,naps.,1\n",
    "codah.tsv": "".join("\t".join(["o", *texts, str(n)]) + "\n" for texts, n in CHOSEN),
    "letters.csv": "question,A,B,C,answer\n"
    + "".join(",".join([*texts, "", "AB"[n]]) + "\n" for texts, n in CHOSEN),
    "from-one.jsonl": json_lines(
        {"question": texts[0], "choices": [{"text": t} for t in texts[1:]], "label": n + 1}
        for texts, n in CHOSEN
    ),
    "copa.csv": "premise,question,choice1,choice2,label\n"
    + "".join(f"{t[0].replace(' ', ',', 1)},{t[1]},{t[2]},{n}\n" for t, n in CHOSEN),
    "lists.jsonl": json_lines(
        {"prompt": texts[0], "choices": texts[1:], "answer": texts[1 + n]} for texts, n in CHOSEN
    ),
}


@pytest.mark.parametrize("name", CHOICES)
def test_choices_are_the_same_in_every_layout(read, name, tmp_path):
    assert [e[:2] for e in read("choose", CHOICES[name], name).examples] == CHOSEN
    assert input_texts("choose", tmp_path / name) == [texts for texts, _ in CHOSEN]


def test_a_label_past_the_last_choice_is_refused(read):
    with pytest.raises(NlmError, match=r"line 3 \('2'\): the label names no choice"):
        read("choose", CHOICES["swag.csv"].replace("naps.,1", "naps.,2"), "swag.csv")


def test_labels_are_spelled_one_way_in_a_whole_file(read):
    text = "question,A,B,C,answer\nOne and one?,2,3,4,2\n"
    dataset = read("choose", text + "Three and four?,6,7,8,7\n", "a.csv")
    assert [example.label for example in dataset.examples] == [0, 1]
    with pytest.raises(NlmError, match="number from 0, or its text"):
        read("choose", text, "a.csv")


SETS = [("news", "sport"), (), ("sport",)]


@pytest.mark.parametrize(
    ("text", "config"),
    [
        (json_lines({"text": "a b", "labels": labels} for labels in SETS), {}),
        ("text,labels\n" + "".join(f'a b,"{list(labels)}"\n' for labels in SETS), {}),
        ("text,labels\na b,Sport | news|sport\nc d,\ne f,sport\n", {"label_separator": "|"}),
        ("text,news,sport\na b,1,1\nc d,0,0\ne f,0,1\n", {"label_columns": ("news", "sport")}),
    ],
)
def test_several_labels_read_from_lists_or_by_a_stated_separator(read, text, config):
    assert [example.label for example in read("classify", text, **config).examples] == SETS


def test_rows_of_flags_are_classes_by_their_places(read):
    text = json_lines({"text": "a", "labels": flags} for flags in ([0, 1, 1], [1.0, 0.0, 0.0]))
    assert [example.label for example in read("classify", text).examples] == [("1", "2"), ("0",)]


def test_flags_read_as_numpy_and_python_write_them_and_an_odd_row_is_bad(read):
    text = 'text,labels\na b,[0. 1. 1.]\nc d,"[True, False, False]"\ne f,[]\n'
    dataset = read("classify", text, skip_bad_rows=True)
    assert [example.label for example in dataset.examples] == [("1", "2"), ("0",)]
    assert [row.line for row in dataset.skipped] == [4]


def test_a_separator_that_is_not_stated_is_pointed_out(read):
    dataset = read("classify", "text,label\na b,x|y\nc d,x\ne f,y\n")
    assert "data.label_separator=|" in dataset.describe()


def test_tfds_gives_tags_answers_and_choices_through_its_own_builders(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    for split in ("train", "valid", "test"):
        (tmp_path / f"{split}.txt").write_text(conll(line="{word} NN I-NP {tag}"), "utf-8")
    (tmp_path / "squad").write_text(squad(SECOND_BO))
    (texts, right), _ = CHOSEN
    record = {"ctx": texts[0], "endings": texts[1:], "label": right, "activity_label": ""}
    (tmp_path / "swag").write_text(
        json_lines(
            record | {"split_type": kind, "source_id": source}
            for kind in ("indomain", "zeroshot")
            for source in ("activitynet", "wikihow")
        )
    )

    def download(_, urls):
        if not isinstance(urls, dict):
            return tmp_path
        return {k: tmp_path / ("squad" if "SQuAD" in url else "swag") for k, url in urls.items()}

    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path / "prepared"))
    for method in ("download", "download_and_extract"):
        monkeypatch.setattr(tfds.download.DownloadManager, method, download)

    def prepared(task, name):
        return task_named(task).read(f"tfds:{name}:train", DataConfig(), None)

    assert sorted(entities(prepared("tag", "conll2003"))) == sorted(NAMES)
    assert prepared("answer", "squad").examples[0].label == (("Bo", 16),)
    assert prepared("choose", "hellaswag").examples[0][:2] == CHOSEN[0]


@pytest.mark.data
@pytest.mark.parametrize(
    ("task", "path", "rows", "labels"),
    [  # CoNLL's counts are those of Tjong Kim Sang and De Meulder's second table
        ("tag", "conll2003/eng.testb", 3453, {"LOC": 1668, "MISC": 702, "ORG": 1661, "PER": 1617}),
        ("answer", "squad_v1.1/dev-v1.1.json", 10_570, {}),
        ("choose", "codah/full_data.tsv", 2776, {"0": 689, "1": 684, "2": 697, "3": 706}),
    ],
)
def test_public_files_read_whole_with_no_flags(glue, task, path, rows, labels):
    summary = json.loads(helpers.nlm("data", task, glue.parent / path, "--json").stdout)
    assert (summary["rows"], summary["labels"]) == (rows, labels)
