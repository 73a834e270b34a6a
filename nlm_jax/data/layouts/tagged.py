"""Sentences with a tag on each word: CoNLL columns, or records with two lists or with spans."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from nlm_jax.config.run import DataConfig, Source
from nlm_jax.data.formats import names
from nlm_jax.data.formats.locations import only
from nlm_jax.data.formats.screening import as_annotated
from nlm_jax.data.formats.sources import open_tables_or_texts
from nlm_jax.data.formats.table import Table
from nlm_jax.data.formats.text import TextFile, tidy
from nlm_jax.data.formats.values import parse_list
from nlm_jax.data.layouts import conll
from nlm_jax.data.layouts.columns import Columns, choose_columns, named_column, stated_column
from nlm_jax.data.layouts.conll import Sentence, Sentences
from nlm_jax.data.layouts.entities import OUTSIDE, Entity, entities_in, with_prefixes
from nlm_jax.data.layouts.examples import Dataset, Example, spellings
from nlm_jax.data.layouts.spans import holds_spans, sentences_with_spans
from nlm_jax.data.reading import EMPTY_TEXT, NUMBERED_TAGS, BadRow
from nlm_jax.errors import NlmError


class Tagging(NamedTuple):
    """A tagging is the label of a text. Both fields count characters."""

    words: tuple[tuple[int, int], ...]
    entities: tuple[Entity, ...]


def read_tagged(source: Source, config: DataConfig) -> Dataset:
    dataset = Dataset(only(source))
    headings = names.WORDS | names.TAGS
    sentences: list[Sentence] = []
    for part in open_tables_or_texts(dataset.source, config, headings, labelled=True):
        found, notes = _sentences_in(part, config)
        sentences += found
        dataset.notes += notes
    if not sentences:
        raise NlmError(f"{dataset.source} has no sentences.\nGive a file of words and tags.")

    spelled = with_prefixes(Counter(tag for sentence in sentences for tag in sentence.tags))
    found_types = (spelled.get(tag, OUTSIDE)[2:] for s in sentences for tag in s.tags)
    types = spellings(dataset, found_types, config)
    spelled = {tag: ours[:2] + types[ours[2:]] for tag, ours in spelled.items()}
    for sentence in sentences:
        if problem := sentence.problem or _problem(sentence, spelled):
            dataset.skipped.append(BadRow(sentence.path, sentence.line, problem))
        else:
            dataset.examples.append(_example(sentence, [spelled[tag] for tag in sentence.tags]))
    dataset.close(config.skip_bad_rows)
    return dataset


def _sentences_in(part: Table | TextFile, config: DataConfig) -> Sentences:
    if isinstance(part, TextFile):
        return conll.read_conll(part, config, labelled=True)
    if conll.has_a_word_in_each_row(part := as_annotated(part.whole(), config)):
        return conll.read_word_rows(part, config, labelled=True)
    every = range(len(part.columns))
    asked = [stated_column(part, config.label, "--label")] if config.label else every
    if (spans := next((i for i in asked if holds_spans(part.values(i))), None)) is not None:
        text = choose_columns(part, config, None, Columns())[0][0]
        chosen = f"text: column {part.columns[text]!r}; spans: {part.columns[spans]!r}"
        found, unit = sentences_with_spans(part, text, spans, config.offsets)
        return Sentences(found, [", ".join(part.notes), f"{chosen}, counted in {unit}"])
    words = named_column(part, next(iter(config.text), None), names.WORD_LISTS, "--text")
    tags = named_column(part, config.label, names.TAG_LISTS, "--label")
    found = list(_records(part, words, tags))
    if len(found) > 1 and all(len(s.words) == 1 for s in found if s.words):
        raise NlmError(
            f"{part.path} has one word in each row, and no sentences.\nGive a sentence in each "
            "row, or call the columns word, tag and sentence_id."
        )
    chosen = f"words: column {part.columns[words]!r}; tags: {part.columns[tags]!r}"
    return Sentences(found, [", ".join(part.notes), chosen])


def _records(table: Table, *columns: int) -> Iterator[Sentence]:
    for row in table.rows:
        words, tags = ([], []) if row.problem else (_items_in(row.cells[i]) for i in columns)
        yield Sentence(table.path, row.line, words, tags, row.problem)


def _items_in(cell: str) -> list[str]:
    """Return the items of a list, or of a text with spaces between them."""
    items = parse_list(cell)
    return cell.split() if items is None else [tidy(str(item or "")) for item in items]


def _problem(sentence: Sentence, spelled: dict[str, str]) -> str | None:
    if not any(sentence.words):
        return EMPTY_TEXT
    if any(tag.startswith(("['", "{'", "[{", "[[", "[(")) for tag in sentence.tags):
        return "the tags are neither a name for each word, nor spans"
    if len(sentence.tags) != len(sentence.words) or not all(sentence.tags):
        return "there is not one tag for each word"
    if all(map(str.isdigit, sentence.tags)) and ({*sentence.tags} != {"0"} or "1" in spelled):
        return NUMBERED_TAGS
    if stray := next((tag for tag in sentence.tags if tag not in spelled), None):
        return f"the tag {stray!r} is not O, and has no prefix such as B- or I-"
    return None


def _example(sentence: Sentence, tags: list[str]) -> Example:
    starts = itertools.accumulate((len(word) + 1 for word in sentence.words), initial=0)
    words = tuple((at, at + len(word)) for at, word in zip(starts, sentence.words, strict=False))
    words = sentence.places or words
    text = sentence.text or " ".join(sentence.words)
    label = Tagging(words, tuple(in_characters(entities_in(tags), words)))
    return Example((text,), label, sentence.path, sentence.line)


def in_characters(entities: Iterable[Entity], words: Sequence[tuple[int, int]]) -> list[Entity]:
    return [Entity(words[e.start][0], words[e.end - 1][1], e.label) for e in entities]
