import itertools
import random
import re
from collections import Counter

import pytest

from nlm_jax import NlmError
from nlm_jax.tokenizers import Tokenizer, learn_merges, train_tokenizer, training
from nlm_jax.tokenizers.bpe import WORD
from tests import helpers

EXERCISE = "aab baac aab baac caaba aac"
TEXT = helpers.story(300)
AWKWARD = [
    "",
    " ",
    "  two  spaces,\ta tab\n\nand an end \n",
    "🙂 大型语言模型 ﬁ ²",
    "\u2581 <0x41> <s> </s> <pad> <unk> \ufeff\x7f",
]


def merges_by_recounting(words):
    """The lecture's four steps, word for word."""
    words = [list(word) for word in words]
    while counts := Counter(pair for word in words for pair in itertools.pairwise(word)):
        pair, times = counts.most_common(1)[0]
        if times < 2:
            return
        yield *pair, times
        for word in words:
            for at, _ in enumerate(word):
                if tuple(word[at : at + 2]) == pair:
                    word[at : at + 2] = ["".join(pair)]


def test_the_lectures_exercise():
    crossing = [(m.token, m.times) for m in learn_merges([EXERCISE], cross_spaces=True)]
    assert crossing[:4] == [("aa", 6), ("aab", 3), ("aac", 3), ("aab ", 2)]
    within = [m.token for m in learn_merges([EXERCISE])]
    assert within[:4] == ["aa", "aab", "aac", " b"]


@pytest.mark.parametrize("cross_spaces", [False, True])
def test_updating_the_counts_gives_the_merges_of_counting_afresh(cross_spaces):
    for seed in range(100):
        text = "".join(random.Random(seed).choices("aaab c\n", k=150))
        expected = merges_by_recounting([text] if cross_spaces else re.findall(WORD, text))
        assert list(learn_merges([text], cross_spaces=cross_spaces)) == list(expected)


@pytest.mark.parametrize("kind", training.KINDS)
def test_every_kind_keeps_to_its_size_and_reads_the_same_once_saved(kind, tmp_path):
    tokenizer = train_tokenizer(kind, [TEXT], 300)
    tokenizer.save(tmp_path)
    ids, loaded = tokenizer.encode("the plot was dull"), Tokenizer.load(tmp_path)
    assert max(ids) < tokenizer.vocab_size <= 300
    assert loaded.decode(ids) == "the plot was dull"
    assert [loaded.encode(text) for text in AWKWARD] == [tokenizer.encode(t) for t in AWKWARD]
    assert len(ids) == 17 if kind == "character" else len(ids) < 17


@pytest.mark.parametrize("kind", ["unigram", "sentencepiece-bpe", "byte-bpe"])
def test_any_text_survives_encoding_and_decoding(kind):
    tokenizer = train_tokenizer(kind, [TEXT, AWKWARD[-1]], 320).framed("end")
    for text in AWKWARD:
        ids = tokenizer.encode(text)
        assert tokenizer.decode(ids) == text
        assert ids.index(tokenizer.end_id) == len(ids) - 1


@pytest.mark.parametrize("kind", ["character", "bpe"])
def test_a_known_alphabet_survives_and_an_unknown_character_shows(kind):
    tokenizer = train_tokenizer(kind, AWKWARD * 3, 500)
    assert [tokenizer.decode(tokenizer.encode(text)) for text in AWKWARD] == AWKWARD
    assert tokenizer.decode(tokenizer.encode("an Ω")) == "an <unk>"


@pytest.mark.parametrize("algorithm", ["unigram", "bpe"])
def test_sentencepiece_gives_its_own_librarys_ids(algorithm):
    processor = training.train_processor([TEXT], 310, algorithm)
    ours = training.converted(processor, algorithm)
    for text in (helpers.story(20, seed=1), "thefilm awfully lovelier", *AWKWARD[:4]):
        assert ours.encode(text).ids == processor.encode(text)


@pytest.mark.parametrize("kind", ["unigram", "sentencepiece-bpe"])
@pytest.mark.parametrize("word", ["zyxw ", "zyxw"])
def test_a_line_of_100_kb_is_trained_on(kind, word):
    tokenizer = train_tokenizer(kind, ["a short line", word * 25_000], 300)
    assert len(tokenizer.encode(word * 50)) < 120


@pytest.mark.parametrize("kind", [kind for kind in training.KINDS if kind != "character"])
def test_too_large_a_vocabulary_gets_the_largest_and_a_notice(kind, capsys):
    size = train_tokenizer(kind, [TEXT], 50_000).vocab_size
    assert f"allows a vocabulary of {size}, not 50,000" in capsys.readouterr().err


@pytest.mark.parametrize("kind", training.KINDS)
def test_too_small_a_vocabulary_is_refused_with_a_size_that_works(kind):
    with pytest.raises(NlmError, match="too small") as refusal:
        train_tokenizer(kind, [TEXT], 3)
    needed = int(re.search(r"take (\d+)", str(refusal.value))[1])
    assert train_tokenizer(kind, [TEXT], needed).vocab_size == needed


def test_a_large_corpus_is_sampled_from_all_over():
    sample = training._sample((f"{number:05}" for number in range(10_000)), most=5000)
    assert 700 < len(sample) <= 1000
    assert {int(text) // 1000 for text in sample} == set(range(10))


def test_a_chat_template_cannot_reach_python(tmp_path):
    train_tokenizer("character", [TEXT], 100).save(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages.__class__.__name__ }}")
    with pytest.raises(NlmError, match="chat template failed"):
        Tokenizer.load(tmp_path).chat([{"role": "user", "content": "hello"}])


def test_the_commands_print_the_trace_and_the_pieces(tmp_path):
    (tmp_path / "exercise.txt").write_text(EXERCISE)
    train = ["tokenizer", "train", "bpe", "--data", tmp_path / "exercise.txt", "--cross-spaces"]
    train += ["--vocab-size", 12, "--out", tmp_path / "bpe"]
    found = re.findall(r"(\d+) times  (\S+)", helpers.nlm(*train).stdout)
    assert found == [("6", "aa"), ("3", "aab"), ("3", "aac"), ("2", "aab_")]
    assert len(helpers.json_lines((tmp_path / "bpe/merges.jsonl").read_text())) == 4
    assert "exists already" in helpers.nlm(*train).stderr

    show = ["tokenizer", "show", tmp_path / "bpe", "aab caac"]
    expected = {"tokens": ["aab ", "c", "aac"], "ids": [11, 7, 10]}
    assert helpers.json_lines(helpers.nlm(*show, "--json").stdout) == [expected]
    coloured = helpers.nlm(
        *show, env={"FORCE_COLOR": "1", "COLORTERM": "truecolor", "TERM": "xterm"}
    )
    assert len(set(re.findall(r"48;[\d;]+m", coloured.stdout))) == 3
