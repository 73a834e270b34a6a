"""No row is lost to a guess about the header, and the lines of a text file are texts."""

import pytest

from nlm_jax import NlmError
from nlm_jax.config.run import DataConfig
from nlm_jax.data.layouts.examples import read_dataset
from tests.data.readers import input_texts

BODY = "".join(f"this is text no. {n},{('late', 'broken')[n % 2]}\n" for n in range(8))


@pytest.fixture
def labelled(tmp_path):
    def read(contents, **config):
        (tmp_path / "a.csv").write_text(contents)
        return read_dataset(str(tmp_path / "a.csv"), DataConfig(**config), "class")

    return read


def texts_in(path, contents, task="classify"):
    path.write_text(contents)
    return [texts[0] for texts in input_texts(task, path)]


@pytest.mark.parametrize("header", ["", "text,aspect\n", "Eintrag,Grund\n"])
def test_a_row_of_usual_names_further_down_is_data(labelled, header):
    assert labelled(header + BODY + "Review,Quality\n" + BODY).rows == 17


@pytest.mark.parametrize("header", ["Eintrag,Grund", "ticket_body,root_cause", "Sentence,Verdict"])
def test_a_header_that_stands_out_needs_no_flag(labelled, header):
    assert labelled(f"{header}\n{BODY}").rows == 8


@pytest.mark.parametrize(
    "first",
    [
        "thanks,gratitude",
        "eintrag,grund",
        "Review,late",
        "what did you make of it?,what went wrong?",
    ],
)
def test_a_first_row_that_could_be_either_is_settled_by_a_flag(labelled, first):
    with pytest.raises(NlmError, match=r"(?s)line 1: .*--header or --no-header"):
        labelled(f"{first}\n{BODY}")
    assert [labelled(f"{first}\n{BODY}", header=h).rows for h in (True, False)] == [8, 9]


def test_a_few_words_over_one_column_of_sentences_are_asked_about(tmp_path):
    with pytest.raises(NlmError, match="--header or --no-header"):
        texts_in(tmp_path / "a.csv", "Guest remarks\nThe room was clean\nI would come again\n")


def test_title_rows_are_counted(labelled):
    described = labelled(f"Survey\nAuthor,The team\ntext,label\n{BODY}").describe()
    assert "2 title row(s) passed over, the first on line 1" in described


def test_a_caption_with_its_value_is_a_title(labelled):
    for header in (None, True):
        assert labelled(f"Generated:,2024-03-01\nEintrag,Grund\n{BODY}", header=header).rows == 8


@pytest.mark.parametrize("task", ["classify", "lm", "tag"])
@pytest.mark.parametrize(
    "lines",
    [
        ["Review", "It was dull", "It was fine"],
        ["Comment, like, and share", "Slow, long, and dull", "Fast, short, and fun"],
        ["it cost 1,000", "it cost 2,500"],
        ["One; two", "three; four"],
        ["fastText writes __label__x first", "and a text next"],
        ["summary, text, " + "and so on, " * 50_000 + "the end"],
    ],
    ids=lambda lines: lines[0][:12],
)
def test_the_lines_of_a_text_file_are_texts(lines, task, tmp_path):
    assert texts_in(tmp_path / "a.txt", "\n".join(lines), task) == lines


@pytest.mark.parametrize("mark", ",;\t")
def test_a_table_with_a_header_is_one_under_any_name(mark, tmp_path):
    contents = f"id{mark}text\n1{mark}a film\n2{mark}a book\n"
    assert texts_in(tmp_path / "a.txt", contents) == ["a film", "a book"]
