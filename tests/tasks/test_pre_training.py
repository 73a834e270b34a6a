"""The examples and the masks that BERT is pre-trained on."""

import random
from collections import Counter

import numpy as np
import pytest

from nlm_jax import hub
from nlm_jax.config.run import DataConfig
from nlm_jax.data.batching.packing import EMPTY
from nlm_jax.data.layouts.corpus import Passage, read_corpus
from nlm_jax.tasks.mlm.masked_text import MaskedText, Masking
from nlm_jax.tasks.mlm.spans import ALONE, FOLLOWS, Spans, sentences, tokenised
from nlm_jax.tokenizers import train_tokenizer
from tests import helpers

MASK = 4


def spans_of(path, text, tokenizer, length, pairs, whole_words=False):
    path.write_text(text)
    corpus = read_corpus(str(path), DataConfig())
    text = tokenised(corpus, range(corpus.characters), tokenizer, whole_words)
    return Spans(text, tokenizer, length, pairs)


def test_sentences_end_at_stops_and_lines_and_documents_at_blank_lines():
    text = 'Mr. Bo left. "Why?" I asked. It is 3.5 m. long\nNext\n \n\nA new one。二。'
    passages = [Passage(text[:15]), Passage(text[15:], first=False), Passage("Another file")]
    assert list(sentences(passages, has_records=False)) == [
        *("Mr. Bo left.", ' "Why?"', " I asked.", " It is 3.5 m. long", " Next", ""),
        *("A new one。", "二。", "", "Another file", ""),
    ]
    assert list(sentences([Passage("One\n\nrecord")], has_records=True)) == ["One", " record", ""]


def test_fifteen_percent_are_chosen_and_shown_as_80_10_10():
    masking, generator = Masking(0.15, MASK, (0, 1, 2, 3), 1000), np.random.RandomState(0)
    ids, counts = np.array([2, *range(10, 21), 3]), Counter()
    for _ in range(10_000):
        shown, chosen = masking.draw(ids, np.ones(len(ids), bool), generator)
        assert not chosen[[0, -1]].any() and (shown == ids)[~chosen].all()
        assert shown[1:-1].min() >= MASK and chosen.sum() <= masking.most(len(ids), 1)
        counts.update(np.select([shown == MASK, shown == ids], ["mask", "same"], "other")[chosen])
    assert counts.total() / 110_000 == pytest.approx(0.15, abs=0.002)
    shares = {fate: count / counts.total() for fate, count in counts.items()}
    assert shares == pytest.approx({"mask": 0.8, "other": 0.1, "same": 0.1}, abs=0.01)


@pytest.fixture
def masked(tiny_bert, tmp_path):
    def masked(whole_words):
        folder, text = hub.open_model(str(tiny_bert)), helpers.story(60).replace("film", "films")
        spans = spans_of(tmp_path / "a.txt", text, folder.tokenizer, 32, True, whole_words)
        return MaskedText([spans], folder, 0.3)

    return masked


@pytest.mark.parametrize("whole_words", [False, True])
def test_a_word_is_split_by_the_masks_only_without_whole_words(masked, whole_words):
    text, halves = masked(whole_words), Counter()
    generator, plural = np.random.RandomState(0), helpers.VOCABULARY.index("##s")
    for one in text.sources[0].draw(list(range(len(text.sizes))) * 10, generator):
        _, chosen = text.masking.draw(one.ids, one.begins_word, generator)
        halves.update(
            int(chosen[at - 1 : at + 1].sum()) for at in np.flatnonzero(one.ids == plural)
        )
    assert halves[2] and bool(halves[1]) != whole_words


def test_a_text_that_draws_no_mask_has_no_score(tiny_bert, tmp_path):
    folder = hub.open_model(str(tiny_bert))
    spans = spans_of(tmp_path / "a.txt", "a film", folder.tokenizer, 32, False)
    scored = [MaskedText([spans], folder, share).scored_tokens for share in (1e-9, 1)]
    assert scored == [0, 2]


def test_masks_change_with_the_step_but_not_with_the_layout(masked):
    def drawn(placement, length, step):
        batch = masked(False).fill(np.array(placement), length, [0, step])
        inputs, real = batch["inputs"], batch["weights"] > 0
        restored = inputs["ids"].copy()
        restored[np.nonzero(real)[0], inputs["masked"][real]] = batch["targets"][real]
        assert MASK not in restored
        assert batch["order_weights"].sum() == pytest.approx(real.sum())
        return {
            example: tuple(inputs["ids"][row, inputs["segments"][row] == slot + 1])
            for (row, slot), example in np.ndenumerate(placement)
            if example != EMPTY
        }

    packed = drawn([[5, 1], [3, EMPTY]], 64, step=0)
    assert packed == drawn([[1], [3], [5]], 32, step=0)
    assert packed != drawn([[5, 1], [3, EMPTY]], 64, step=1)


@pytest.fixture
def counting(tmp_path):
    """Documents in which every word is new, and tells its own place."""
    generator, words = random.Random(0), iter(range(10**6))
    text = "\n".join(
        "".join(
            " ".join(f"w{next(words)}" for _ in range(generator.choice([2, 3, 5, 30]))) + "\n"
            for _ in range(generator.randint(1, 9))
        )
        + f"w{next(words)}\n"
        for _ in range(100)
    )
    tokenizer = train_tokenizer("word", text, 10**5).framed("both")
    documents = {int(w[1:]): n for n, part in enumerate(text.split("\n\n")) for w in part.split()}

    def examples(pairs):
        spans = spans_of(tmp_path / "a.txt", text, tokenizer, 24, pairs)
        drawn = spans.draw(range(len(spans.sizes)), np.random.RandomState(0))
        for one, size in zip(drawn, spans.sizes, strict=True):
            assert len(one.ids) <= size <= 24
            own = [tokenizer.decode(one.ids[one.types == n].tolist()) for n in (0, 1)]
            assert one.ids.tolist() == tokenizer.encode(own[0], own[1] or None)
            yield *([int(word[1:]) for word in part.split()] for part in own), one.order

    return examples, documents


@pytest.mark.parametrize("pairs", [False, True])
def test_the_first_spans_hold_every_token_once_and_stay_in_their_documents(counting, pairs):
    examples, documents = counting
    firsts = [first for first, _, _ in examples(pairs)]
    assert [word for span in firsts for word in span] == list(documents)
    assert all(documents[span[0]] == documents[span[-1]] for span in firsts)


def test_half_the_second_spans_follow_and_length_does_not_tell_which(counting):
    examples, documents = counting
    pairs = [example for example in examples(True) if example[2] != ALONE]
    lengths = {True: [], False: []}
    for first, second, order in pairs:
        assert (second[0] == first[-1] + 1) == (order == FOLLOWS)
        assert (documents[first[0]] == documents[second[0]]) == (order == FOLLOWS)
        lengths[order == FOLLOWS].append(len(second))
    assert len(lengths[True]) / len(pairs) == pytest.approx(0.5, abs=0.06)
    assert np.mean(lengths[True]) == pytest.approx(np.mean(lengths[False]), abs=0.6)
