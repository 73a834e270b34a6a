"""Text for a language model. It is streamed, unless it is a table that must be read whole."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import islice, starmap
from pathlib import Path
from typing import Any, NamedTuple

from nlm_jax.config.run import DataConfig, Source
from nlm_jax.data.batching.token_cache import VERSION, Run, TokenFile, cached_tokens
from nlm_jax.data.formats.locations import find_files, only
from nlm_jax.data.formats.names import SOURCE_AND_TARGET, name_key
from nlm_jax.data.formats.screening import UNUSED
from nlm_jax.data.formats.sources import NOT_FILES, holds_records, stream_tables
from nlm_jax.data.formats.text import TextFile, composed, is_pipe
from nlm_jax.data.layouts import token_ids
from nlm_jax.data.layouts.columns import choose_columns
from nlm_jax.data.layouts.conversations import BadConversation, conversation, layout_of, parsed
from nlm_jax.data.layouts.token_ids import TokenArrays
from nlm_jax.data.reading import EMPTY_TEXT, BadRow, Columns, Reading, Table
from nlm_jax.errors import NlmError, listing
from nlm_jax.files import remembered
from nlm_jax.tokenizers import Tokenizer
from nlm_jax.tokenizers.scripts import PART, parts
from nlm_jax.version import __version__

MOST_HELD_OUT = 1_000_000  # characters: enough to measure a loss, and quick to do so
PIECES_AT_ONCE = 1024


class Passage(NamedTuple):
    """A passage is a whole record, or a part of a text file."""

    text: str
    first: bool = True  # of its document


@dataclass
class Corpus(Reading):
    """A text file is one stream. A record, of JSON or a table, is one document."""

    config: DataConfig = field(default_factory=DataConfig)
    usual: Columns = field(default_factory=Columns)
    encodings: dict[str, str] = field(default_factory=dict)  # of each text file
    has_chats: bool = False  # whether each record is a list of messages, as JSON
    has_ids: bool = False  # whether each record is token ids, as JSON
    has_labels: bool = False  # whether some record leaves tokens out of the loss
    largest_id: int = 0
    characters: int = 0
    first_passage: int = 0  # its characters; a first record is never held out
    fingerprint: str = ""

    @property
    def has_records(self) -> bool:
        return not self.encodings

    @property
    def whole(self) -> range:
        return range(self.characters)

    @cached_property
    def streams(self) -> list[TextFile]:
        return [TextFile(Path(path), encoding) for path, encoding in self.encodings.items()]

    @property
    def has_completions(self) -> bool:
        """Tell whether the conversations are prompts and completions, which need no template."""
        return self.has_chats and self.columns.text[0].lower() == "prompt"

    def texts(self, span: range) -> Iterator[str]:
        """Yield the text in a span, without the JSON around a conversation's messages."""
        for text, _ in self.passages(span):
            yield from (m["content"] for m in parsed(text)[0]) if self.has_chats else [text]

    def bytes_in(self, span: range) -> int:
        """Count a span's bytes of UTF-8 once, since reaching it may read the whole corpus."""
        key = "bytes", self.fingerprint, span
        return remembered([], key, lambda: sum(len(text.encode()) for text in self.texts(span)))

    def amount(self) -> str:
        if self.has_ids:
            return f"token ids up to {self.largest_id:,}, in {self.rows:,} document(s)"
        kind = "conversation" if self.has_chats else "document" if self.has_records else "stream"
        return f"{self.characters:,} characters in {self.rows:,} {kind}(s)"

    def split(self, share: float) -> tuple[range, range]:
        """Return the characters to train on, and the last `share` of them to hold out."""
        cut = max(int((1 - share) * self.characters), self.characters - MOST_HELD_OUT)
        cut = max(cut, self.first_passage) if self.has_records else cut
        return range(cut), range(cut, self.characters)

    def passages(self, span: range | None = None) -> Iterator[Passage]:
        """Yield the text in a span of characters. A record goes to the span in which it ends."""
        span = self.whole if span is None else span
        end = 0
        for passage in (one for one in self._read() if not isinstance(one, BadRow)):
            start, end = end, end + len(passage.text)
            if start >= span.stop:
                return
            if self.has_records:
                if end - 1 in span:
                    yield passage
            elif end > span.start:
                text = passage.text[max(0, span.start - start) : span.stop - start]
                yield Passage(text, passage.first or start <= span.start)

    def _read(self) -> Iterator[Passage | BadRow]:
        if self.has_records:
            return self._records()
        return (passage for file in self.streams for passage in _stream(file))

    def _records(self) -> Iterator[Passage | BadRow]:
        chosen: dict[str, tuple[str, ...]] = {}  # the columns of each file
        for table in stream_tables(self.source, self.config):
            if table.path not in chosen and not all(row.problem for row in table.rows):
                chosen[table.path] = self._choose_columns(table)
            names = chosen.get(table.path, ("",))
            for row in table.every_row():
                found = row.problem or self._passage_of(table.record(row), names)
                yield BadRow(table.path, row.line, found) if isinstance(found, str) else found

    def _passage_of(self, record: dict[str, str], names: tuple[str, ...]) -> Passage | str:
        """Return the record as a passage, noting its labels and ids, or what is wrong with it."""
        if self.has_ids:
            if not (ids := token_ids.ids_of(record)):
                return token_ids.NOT_IDS
            self.has_labels |= "labels" in ids
            self.largest_id = max(self.largest_id, max(ids[token_ids.COLUMN]))
            return Passage(json.dumps(ids))
        if not self.has_chats:
            text = record.get(names[0], "")
            return Passage(text) if text.strip() else EMPTY_TEXT
        if record.get("answer") in UNUSED:
            return "the answer is not accept"
        try:
            text, has_labels = conversation(record, names)
        except BadConversation as error:
            return str(error)
        self.has_labels |= has_labels
        return Passage(text)

    def _choose_columns(self, table: Table) -> tuple[str, ...]:
        keys = set(map(name_key, table.columns))
        stated = bool(self.config.text)
        usual = self.columns if self.columns.text else self.usual
        names = None if stated else layout_of(table.columns)
        could_be_ids = not (stated or names or keys & {"text", "content"})
        asks_for_ids = could_be_ids or self.config.text == (token_ids.COLUMN,)
        if is_ids := asks_for_ids and token_ids.COLUMN in table.columns:
            names = (token_ids.COLUMN,)
        if not names:
            found, _ = choose_columns(table, self.config, None, usual)
            names = tuple(table.columns[index] for index in found)
            halves = any({*pair} <= keys for pair in SOURCE_AND_TARGET if "text" not in pair)
            if len(names) > 1 or (halves and not stated and "text" not in keys):
                raise NlmError(
                    f"{table.path}: a record is one text, but there are {listing(table.columns)}.\n"
                    "Choose one with --text, call two of them prompt and completion, or translate."
                )
        is_chat = len(names) > 1 or table.values(table.columns.index(names[0]))[0][:3] == '[{"'
        if self.columns.text and (is_chat, is_ids) != (self.has_chats, self.has_ids):
            other = "token ids" if is_ids or self.has_ids else "conversations"
            raise NlmError(f"{self.source} holds both texts and {other}.\nGive one kind.")
        self.columns = Columns(names)
        self.has_chats, self.has_ids = is_chat, is_ids
        self.notes += [", ".join(table.notes), f"text: column {' and '.join(map(repr, names))}"]
        return names


def read_corpus(source: Source, config: DataConfig, usual: Columns | None = None) -> Corpus:
    """Read plain text. A column called as in `usual` is tried first."""
    corpus = read_any_corpus(source, config, usual)
    if isinstance(corpus, TokenArrays) or corpus.has_chats or corpus.has_ids:
        kind = "conversations" if corpus.has_chats else "token ids"
        raise NlmError(f"{corpus.source} holds {kind}, which are for lm.\nGive plain text here.")
    return corpus


def read_any_corpus(
    source: Source, config: DataConfig, usual: Columns | None = None
) -> Corpus | TokenArrays:
    """Read text, conversations or token ids. Files that were checked are not checked again."""
    source = only(source)
    paths = [] if source.startswith(NOT_FILES) else find_files(source)
    if arrays := [path for path in paths if path.suffix.lower() in token_ids.SUFFIXES]:
        if arrays != paths:
            raise NlmError(f"{source} holds both token ids and text.\nGive files of one kind.")
        return token_ids.read_arrays(source, arrays)
    corpus = Corpus(source, config=config, usual=usual or Columns())
    if not paths or any(map(is_pipe, paths)):
        _survey(corpus, paths)
        return corpus
    how = replace(config, train=None, eval=None, weights=None, max_length=None, eval_share=None)
    key = __version__, VERSION, source, paths, how, corpus.usual
    found = remembered(paths, key, lambda: _survey(corpus, paths))
    found["columns"] = Columns(tuple(found["columns"]))
    found["skipped"] = list(starmap(BadRow, found["skipped"]))
    vars(corpus).update(found)
    return corpus


def _survey(corpus: Corpus, paths: list[Path]) -> dict[str, Any]:
    """Check and count a corpus in one pass, and give the fields that this has filled in."""
    source, config = corpus.source, corpus.config
    plain = [path for path in paths if not holds_records(path, config)]
    if 0 < len(plain) < len(paths):
        raise NlmError(f"{source} holds both plain text and records.\nGive files of one kind.")
    corpus.streams = [TextFile.to_stream(path, config.encoding) for path in plain]
    corpus.encodings = {str(file.path): file.encoding for file in corpus.streams}
    corpus.notes += corpus.encodings.values()
    digest = hashlib.sha256(bytes(corpus.has_records))
    blank = True
    for found in corpus._read():
        if isinstance(found, BadRow):
            corpus.skipped.append(found)
            continue
        text, first = found
        if first:
            corpus.rows += 1
            digest.update(b"\xff")  # No UTF-8 has that byte.
        digest.update(text.encode())
        blank &= text.isspace()
        corpus.first_passage = corpus.first_passage or len(text)
        corpus.characters += len(text)
    corpus.check_rows(config.skip_bad_rows)
    if blank:
        raise NlmError(f"{source} is empty.\nGive a file with text in it.")
    corpus.fingerprint = digest.hexdigest()
    names = {each.name for each in fields(corpus)} - {"source", "config", "usual"}
    return {name: getattr(corpus, name) for name in names} | {"columns": corpus.columns.text}


def _stream(file: TextFile) -> Iterator[Passage]:
    rest = ""
    first = True
    for block in file.blocks():
        *whole, rest = parts(composed(rest + block), PART)
        for text in whole:
            yield Passage(text, first)
            first = False
    if rest:
        yield Passage(rest, first)


def tokenised_lines(corpus: Corpus, span: range, tokenizer: Tokenizer, framed: bool) -> TokenFile:
    """Make a document of each filled line, for a model whose context ends with a sentence.

    A line has its frame, or else only its known words.
    """
    before, after = tokenizer.frame if framed else ([], [])
    dropped = None if framed else tokenizer.unknown_id

    def runs() -> Iterator[Run]:
        pieces = _pieces(corpus, span)
        has_begun = False
        while some := list(islice(pieces, PIECES_AT_ONCE)):
            encoded = tokenizer.encode_bare(text for text, _ in some)
            for (_, begins), ids in zip(some, encoded, strict=True):
                if begins and has_begun:
                    yield after, False
                has_begun = True
                known = [i for i in ids if i != dropped]
                yield before + known if begins else known, begins
        if has_begun:
            yield after, False

    key = "lines", corpus.fingerprint, span, tokenizer.fingerprint(), framed
    return cached_tokens(key, runs(), tokenizer.vocab_size)


def _pieces(corpus: Corpus, span: range) -> Iterator[tuple[str, bool]]:
    """Yield each piece of text, and whether it begins a line. A long line has several."""
    begins = True
    for passage in corpus.passages(span):
        begins |= passage.first
        for number, piece in enumerate(passage.text.split("\n")):
            begins |= number > 0
            if piece.strip():
                yield piece.strip(), begins
                begins = False
