"""Bytes become the text that was written, or the file is called ambiguous."""

import pytest

from nlm_jax import NlmError
from nlm_jax.data.formats.text import TextFile
from tests import helpers

GERMAN = "Die Größe der Straße überrascht, und später fährt die Bahn über die Brücke.\n" * 40


@pytest.mark.parametrize(
    ("name", "text"), [("pound-sign-1252.csv", "£20"), ("italian-1252.csv", "Non è buono")]
)
def test_a_few_words_in_a_code_page_are_ambiguous_until_it_is_named(name, text):
    message = helpers.shown("classify", helpers.INPUTS / name)
    assert "could be in" in message and "--encoding" in message
    assert text in str(helpers.shown("classify", helpers.INPUTS / name, "--encoding", "cp1252"))


@pytest.mark.parametrize("at", [0, 76, -1])
def test_utf8_with_a_stray_byte_is_never_read_as_a_code_page(tmp_path, at):
    raw = GERMAN.encode()
    (path := tmp_path / "text.txt").write_bytes(raw[:at] + b" \x92 " + raw[at:])
    with pytest.raises(NlmError, match="--encoding"):
        list(TextFile(path))


def test_a_stray_byte_far_from_the_accents_stops_a_prediction(trained):
    result = helpers.nlm("predict", trained, "--input", helpers.INPUTS / "stray-byte.csv")
    assert (result.exit_code, result.stdout) == (2, "") and "--encoding" in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_enough_text_is_read_however_late_its_accents_begin(tmp_path, encoding):
    text = "Das ist nur ein Satz.\n" * 20_000 + GERMAN
    (path := tmp_path / "text.txt").write_bytes(text.encode(encoding))
    assert "".join(TextFile(path).blocks()) == text


@pytest.mark.parametrize("between", [0, 120_000])
def test_utf8_is_a_rival_even_with_more_stray_bytes_than_accents(tmp_path, between):
    text = "Das ist nur ein Satz.\n" * between + "Die Straße ist schön.\n"
    (path := tmp_path / "text.txt").write_bytes(
        b"It\x92s a caf\xe9, isn\x92t it?\n" + text.encode()
    )
    with pytest.raises(NlmError, match=r"(?s)utf-8.*--encoding"):
        list(TextFile(path))


def test_a_code_page_is_found_from_lines_that_are_far_apart(tmp_path):
    text = ("A plain line.\n" * 2000 + "Очень хороший фильм, но слишком длинный.\n") * 20
    (path := tmp_path / "text.txt").write_bytes(text.encode("cp1251"))
    assert "".join(TextFile(path).blocks()) == text
