"""The one interface of every tokenizer, trained here or published."""

import hashlib
import itertools
import re
import shutil
import threading
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tokenizers
from jaxtyping import Bool, Int
from tokenizers import normalizers, pre_tokenizers

from nlm_jax import console
from nlm_jax.arguments import checked_texts
from nlm_jax.errors import NlmError
from nlm_jax.files import atomically, write_json, write_text
from nlm_jax.tokenizers import classes
from nlm_jax.tokenizers.chat import Chat, Messages
from nlm_jax.tokenizers.classes import GENERIC, steps_of, token_named
from nlm_jax.tokenizers.encoded import Encoded, Located, as_written, compose, locate, no_room
from nlm_jax.tokenizers.loading import FILES, load_backend, whole_config

CHUNK = 512  # the library's objects take kilobytes for each text, so few are held at once
PLENTY = 2**14  # characters, up to which a text is simply tokenised
_CUTTING = threading.Lock()  # not on the tokenizer, which can so be pickled
SENTINEL = "<extra_id_{}>"
Framing = Literal["none", "start", "end", "both"]
# What clean_up_tokenization_spaces joins to the word before it.
_LOOSE = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_BYTE = re.compile("<0x[0-9A-F]{2}>")  # SentencePiece's token for a byte
# Byte-level BPE writes a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [byte for byte in range(33, 256) if chr(byte).isprintable()]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
BYTE_OF |= {chr(256 + n): b for n, b in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}


def _from_bytes(token: str) -> str:
    if not set(token) <= BYTE_OF.keys():  # an added token is stored as it is written
        return token
    return bytes(BYTE_OF[c] for c in token).decode(errors="backslashreplace")


def _with_whole_characters(tokens: list[str]) -> list[str]:
    """Mend broken characters, for one of which the library would replace a whole run of bytes."""
    mended = []
    for are_bytes, run in itertools.groupby(tokens, lambda token: bool(_BYTE.fullmatch(token))):
        if are_bytes:
            text = bytes(int(token[1:-1], 16) for token in run).decode(errors="replace")
            mended += [f"<0x{byte:02X}>" for byte in text.encode()]
        else:
            mended += run
    return mended


class Tokenizer:
    """A tokenizer converts text to token ids and back, whether it is published or newly trained.

    Every kind of tokenizer is stored as `tokenizer.json` and run from that file. The stable
    interface is `load`, `save`, `encode`, `decode`, `batch`, `tokens`, `labels`, `chat` and
    `vocab_size`. The other members may change between releases.
    """

    def __init__(
        self, backend: tokenizers.Tokenizer, config: dict[str, Any], folder: Path | None = None
    ) -> None:
        self._backend, self._config, self._folder = backend, config, folder
        backend.encode_special_tokens = bool(config.get("split_special_tokens"))

    @staticmethod
    def load(folder: str | Path) -> "Tokenizer":
        """Load and return the tokenizer whose files are in `folder`."""
        folder = Path(folder)
        if not folder.is_dir():
            raise NlmError(f"{folder} is not a folder.\nGive the one that holds tokenizer.json.")
        config = whole_config(folder)
        return Tokenizer(load_backend(folder, config), config, folder)

    @cached_property
    def for_targets(self) -> "Tokenizer":
        """Return the tokenizer for target texts, which is this one except in a Marian model.

        Marian splits its target language with a second SentencePiece model, into the same
        vocabulary.
        """
        if not (self._folder and (self._folder / "target.spm").exists()):
            return self
        return Tokenizer(load_backend(self._folder, self._config, for_targets=True), self._config)

    @property
    def vocab_size(self) -> int:
        """Return the number of tokens in the vocabulary, including the special tokens."""
        return int(self._backend.get_vocab_size())

    def encode(self, text: str, pair: str | None = None) -> list[int]:
        """Return the ids of a text or a pair of texts, with the model's special tokens added."""
        return list(self._backend.encode(text, pair).ids)

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text that `ids` stand for, without the special tokens."""
        return self._cleaned(self._backend.decode(list(ids)))

    def batch(
        self,
        texts: Iterable[str],
        pairs: Iterable[str] | None = None,
        max_length: int | None = None,
    ) -> dict[str, Int[np.ndarray, "texts length"]]:
        """Encode texts as a dict of right-padded arrays, to be passed as `module(**batch)`.

        The dict has `ids`, and `segments`, which is 1 for tokens and 0 for padding. If `pairs`
        gives a second text for each text, it also has the token `types`. Texts are truncated to
        `max_length` tokens, which defaults to the tokenizer's own limit.
        """
        columns = [checked_texts(some) for some in (texts, pairs) if some is not None]
        if len(columns[0]) != len(columns[-1]):
            raise NlmError("There are not as many pairs as texts.\nGive one for each.")
        examples = list(zip(*columns, strict=True))
        encoded = self.encode_all(examples, max_length or self.max_length or 2**31)
        is_token = np.arange(encoded.lengths.max(initial=0)) < encoded.lengths[:, None]
        ids, types = np.zeros((2, *is_token.shape), np.int32)
        ids[is_token] = encoded.ids
        if self.gives_token_types:
            types[is_token] = encoded.types
        arrays = {"ids": ids, "segments": is_token.astype(np.int32)}
        return arrays if pairs is None else arrays | {"types": types}

    @property
    def max_length(self) -> int | None:
        stated = self._config.get("model_max_length", self._config.get("max_len"))
        return int(stated) if isinstance(stated, int | float) and 0 < stated < 2**31 else None

    @property
    def truncation_side(self) -> str:
        """Return the side from which a long text loses tokens, "right" or "left"."""
        return str(self._config.get("truncation_side", "right"))

    @property
    def gives_token_types(self) -> bool:
        """Tell whether the model takes token types, which tell the two texts of a pair apart."""
        return "token_type_ids" in self._config.get("model_input_names", ())

    @property
    def unsettled_characters(self) -> int:
        """Count the characters at the end of a decoded text that a later token can change."""
        is_bpe = isinstance(self._backend.model, tokenizers.models.BPE)
        cleans = self._config.get("clean_up_tokenization_spaces") and not is_bpe
        return max(map(len, _LOOSE)) if cleans else 0

    def _cleaned(self, text: str) -> str:
        for loose in _LOOSE if self.unsettled_characters else ():
            text = text.replace(loose, loose.strip())
        return text

    def generated_text(self, ids: Sequence[int], ends: Sequence[int] = ()) -> str:
        """Decode generated ids, dropping only the padding, start and end tokens.

        Unlike `decode`, this keeps other special tokens, such as T5's `<extra_id_0>`. `ends` lists
        further end tokens to drop.
        """
        silent = {self.padding_id, self.start_id, self.end_id, *ends} & {*self.special_ids}
        tokens = _with_whole_characters(self.tokens([i for i in ids if i not in silent]))
        decoder = self._backend.decoder
        return self._cleaned(decoder.decode(tokens) if decoder else " ".join(tokens))

    def tokens(self, ids: Sequence[int]) -> list[str]:
        """Return the vocabulary's entry for each id."""
        return [self._backend.id_to_token(int(index)) or "" for index in ids]

    def labels(self, ids: Sequence[int]) -> list[str]:
        """Return each token in a readable form, with spaces and partial characters made visible."""
        tokens = self.tokens(ids)
        if isinstance(self._backend.decoder, tokenizers.decoders.ByteLevel):
            tokens = [_from_bytes(token) for token in tokens]
        return [console.visible(token.replace("\u2581", " ")) for token in tokens]

    @cached_property
    def byte_lengths(self) -> Int[np.ndarray, " vocabulary"]:
        """Count the bytes of UTF-8 that each token adds to a text. A special token adds none."""
        ids = range(self.vocab_size)
        tokens = self.tokens(ids)
        # Behind another token, one keeps the space that a decoder strips from a text's start.
        first = self.encode_bare(["a"])[0]
        start, *texts = self._backend.decode_batch([first, *([*first, index] for index in ids)])
        lengths = np.array([len(text.encode()) for text in texts]) - len(start.encode())
        # A part of a character would decode to the three bytes of the replacement character.
        is_byte_level = isinstance(self._backend.decoder, tokenizers.decoders.ByteLevel)
        for index in (index for index in ids if "\ufffd" in texts[index]):
            if is_byte_level or _BYTE.fullmatch(tokens[index]):
                lengths[index] = len(tokens[index]) if is_byte_level else 1
        return lengths.clip(0)

    def chat(self, messages: Messages, *, reply: bool = True, **options: Any) -> str:
        """Format a conversation with the model's chat template, and return the text.

        `messages` is a list of dicts with a `role` and a `content`. With `reply`, the text ends
        where the assistant's next reply begins. `options`, such as `tools`, go to the template.
        """
        chat = Chat(self._config, messages, options)
        chat.check_nothing_is_dropped()
        return chat.render(reply)

    def loss_mask(
        self, messages: Messages, loss_on: str = "assistant", **options: Any
    ) -> Bool[np.ndarray, " tokens"]:
        """Return a mask of the assistant's tokens with its end tokens, or of "all" the tokens.

        A reply with a `weight` of 0 is left out.
        """
        chat = Chat(self._config, messages, options)
        reply_end = "" if self.reply_end_id is None else self.tokens([self.reply_end_id])[0]
        if loss_on == "all":
            return ~self.encode_marking(chat.whole, chat.unlearned_spans(reply_end))[1]
        return self.encode_marking(chat.whole, chat.assistant_spans(reply_end))[1]

    def encode_marking(
        self, text: str, spans: Iterable[range]
    ) -> tuple[list[int], Bool[np.ndarray, " tokens"]]:
        """Return a text's ids without special tokens, and which of them touch these characters."""
        encoding = self._backend.encode(text, add_special_tokens=False)
        starts, ends = np.array(encoding.offsets, int).reshape(-1, 2).T
        mask = np.zeros(len(starts), bool)
        for span in spans:
            mask |= (ends > span.start) & (starts < span.stop)
        return encoding.ids, mask

    @property
    def has_chat_template(self) -> bool:
        return bool(self._config.get("chat_template"))

    @cached_property
    def reply_end_id(self) -> int | None:
        """Return the id of the special token that ends a reply in the chat template, or `None`."""
        messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "REPLY"}]
        (after,) = self.encode_bare([self.chat(messages, reply=False).rpartition("REPLY")[2]])
        return next((index for index in after if index in self.special_ids), None)

    @property
    def start_id(self) -> int | None:
        return self._special_id("bos_token", "cls_token", usual=("<s>", "[CLS]", "<|endoftext|>"))

    @property
    def end_id(self) -> int | None:
        return self._special_id("eos_token", "sep_token", usual=("</s>", "[SEP]", "<|endoftext|>"))

    @property
    def padding_id(self) -> int | None:
        return self._special_id("pad_token", usual=("<pad>", "[PAD]"))

    @property
    def unknown_id(self) -> int | None:
        return self._special_id("unk_token", usual=("<unk>", "[UNK]"))

    @property
    def mask_id(self) -> int | None:
        return self._special_id("mask_token", usual=("[MASK]", "<mask>"))

    @cached_property
    def special_ids(self) -> list[int]:
        added = self._backend.get_added_tokens_decoder()
        return sorted(index for index, token in added.items() if token.special)

    @property
    def added_ids(self) -> list[int]:
        """Return the ids that were added to the vocabulary, but for the usual special tokens."""
        usual = {self.start_id, self.end_id, self.padding_id, self.unknown_id, self.mask_id}
        return sorted(self._backend.get_added_tokens_decoder().keys() - usual)

    def _special_id(self, *names: str, usual: Sequence[str]) -> int | None:
        if self._config.get(names[0], "") is None:  # Qwen has no start token, but the word <s>.
            is_special = self._backend.token_to_id(usual[0]) in self.special_ids
            usual = usual[:1] if is_special else ()
        tokens = [*filter(None, (token_named(self._config, name) for name in names)), *usual]
        return next((i for i in map(self._backend.token_to_id, tokens) if i is not None), None)

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """Return the ids of the special tokens that `encode` puts before a text, and after it."""
        encoding = self._backend.encode("a")
        added = encoding.special_tokens_mask
        first, last = added.index(0), len(added) - added[::-1].index(0)
        return encoding.ids[:first], encoding.ids[last:]

    @cached_property
    def separators(self) -> list[int]:
        """Return the ids of the special tokens between the two texts of a pair."""
        encoding = self._backend.encode("a", "a")
        before, after = self.frame
        added = np.array(encoding.ids)[np.array(encoding.special_tokens_mask, bool)].tolist()
        return list(added[len(before) : len(added) - len(after)])

    def with_padding(self, index: int) -> "Tokenizer":
        config = self._config | {"pad_token": self.tokens([index])[0]}
        return Tokenizer(self._backend, config, self._folder)

    def with_mask(self) -> "Tokenizer":
        """Return this tokenizer if it has a mask token, or else a copy with `[MASK]` added."""
        if self.mask_id is not None:
            return self
        backend = self._copied_backend()
        backend.add_special_tokens([tokenizers.AddedToken("[MASK]", lstrip=True, special=True)])
        changes = {"mask_token": "[MASK]", "split_special_tokens": False}
        return Tokenizer(backend, self._config | changes)

    @property
    def sentinel_ids(self) -> list[int]:
        """Return the ids of T5's `<extra_id_0>`, `<extra_id_1>` and so on, if there are any."""

        def id_of(number: int) -> int | None:
            # mT5's are pieces of its SentencePiece model, each with a space before it.
            found = (self._backend.token_to_id(s + SENTINEL.format(number)) for s in ("", "\u2581"))
            return next((index for index in found if index is not None), None)

        found: Any = itertools.takewhile(lambda i: i is not None, map(id_of, itertools.count()))
        return list(found)

    def with_sentinels(self) -> "Tokenizer":
        """Return this tokenizer if it has sentinels, or else a copy with T5's hundred added."""
        if self.sentinel_ids:
            return self
        backend = self._copied_backend()
        names = map(SENTINEL.format, range(100))
        backend.add_special_tokens([tokenizers.AddedToken(name, lstrip=True) for name in names])
        return Tokenizer(backend, self._config | {"split_special_tokens": False})

    def truncating(self, side: str) -> "Tokenizer":
        """Return a copy with which a long text loses tokens from this side."""
        return Tokenizer(self._backend, self._config | {"truncation_side": side}, self._folder)

    def normalized(self, text: str) -> str:
        """Return a text as it is before it is split, such as in lower case."""
        normalizer = self._backend.normalizer
        return str(normalizer.normalize_str(text)) if normalizer else text

    def preceded_by(
        self, normalizing: Sequence[Any] = (), splitting: Sequence[Any] = ()
    ) -> "Tokenizer":
        """Return a copy that runs these normalizers and pre-tokenizers before its own."""
        backend = self._copied_backend()
        if normalizing:
            steps = [*normalizing, *steps_of(backend.normalizer)]
            backend.normalizer = normalizers.Sequence(steps)
        if splitting:
            steps = [*splitting, *steps_of(backend.pre_tokenizer)]
            backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
        # Transformers' class for a particular model would put that model's own steps back.
        inputs = classes.WITH_TYPES if self.gives_token_types else classes.WITHOUT_TYPES
        changes = {"tokenizer_class": GENERIC, "model_input_names": inputs}
        return Tokenizer(backend, self._config | changes)

    def with_files_copied_to(self, folder: Path) -> "Tokenizer":
        """Return a copy that no longer reads the folder that this one came from."""
        self._copy_files(folder)
        return Tokenizer(self._backend, self._config, folder)

    def _copied_backend(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(self._backend.to_str())

    def _copy_files(self, folder: Path) -> None:
        for name in FILES:
            if self._folder and (self._folder / name).exists():
                with atomically(folder / name) as draft:
                    shutil.copyfile(self._folder / name, draft)

    def framed(self, framing: Framing) -> "Tokenizer":
        """Return a copy that adds the start token, the end token, both or neither to each text."""
        if self.end_id is None:
            raise NlmError("The tokenizer has no end token.\nName one as eos_token in its config.")
        ids = self.end_id if self.start_id is None else self.start_id, self.end_id
        start, end = self.tokens(ids)
        backend = self._copied_backend()
        backend.post_processor = classes.template(
            [(start, ids[0])] if framing in ("start", "both") else [],
            [(end, ids[1])] if framing in ("end", "both") else [],
        )
        # Transformers' class for a particular model would put that model's own frame back.
        config = {key: value for key, value in self._config.items() if not key.startswith("add_")}
        config |= {"tokenizer_class": GENERIC, "bos_token": start, "eos_token": end}
        inputs = classes.WITH_TYPES if framing == "both" else classes.WITHOUT_TYPES
        return Tokenizer(backend, config | {"model_input_names": inputs})

    def encode_bare(self, texts: Iterable[str]) -> list[list[int]]:
        """Return the ids of each text, without adding special tokens."""
        encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def encode_all(self, examples: Sequence[tuple[str, ...]], max_length: int) -> Encoded:
        """Encode texts or pairs, truncating to `max_length`. A pair's longer text is cut first."""
        ids, types, lengths, truncated = array("i"), array("b"), array("i"), array("b")
        for start in range(0, len(examples), CHUNK):
            chunk = [self._enough_of(one, max_length) for one in examples[start : start + CHUNK]]
            inputs = [texts if len(texts) == 2 else texts[0] for texts in chunk]
            for texts, encoding in zip(chunk, self._backend.encode_batch_fast(inputs), strict=True):
                truncated.append(len(encoding) > max_length)
                if truncated[-1]:
                    encoding = self._encode_cut(texts, max_length)
                ids.extend(encoding.ids)
                types.extend(encoding.type_ids)
                lengths.append(len(encoding))
        return Encoded(np.array(ids), np.array(types), np.array(lengths), np.array(truncated, bool))

    def _enough_of(self, texts: tuple[str, ...], max_length: int) -> tuple[str, ...]:
        """Drop most of what truncation would, so that a huge text is never tokenised whole."""

        def enough(text: str, size: int) -> str:
            if len(text) <= size:
                return text
            part = text[:size] if self.truncation_side == "right" else text[-size:]
            has_plenty = len(self.encode_bare([part])[0]) > 2 * max_length
            return part if has_plenty else enough(text, 4 * size)

        size = max(PLENTY, 16 * max_length)
        return texts if max(map(len, texts)) <= size else tuple(enough(t, size) for t in texts)

    def encodings(self, texts: tuple[str, ...], max_length: int) -> list[tokenizers.Encoding]:
        """Return an example's truncated encoding, with offsets, and then those of its overflow."""
        first = self._encode_cut(texts, max_length)
        return [first, *first.overflowing]

    def standalone(
        self, max_length: int, prompt: str = "", lower_case: bool = False, overlap: int = 0
    ) -> str:
        """Return the text of a `tokenizer.json` that truncates and pads without a config file.

        The windows of a text's overflow share `overlap` tokens.
        """
        backend = self._copied_backend()
        side = "right" if overlap else self.truncation_side
        backend.enable_truncation(max_length, stride=overlap, direction=side)
        padding = self.padding_id or 0
        backend.enable_padding(pad_id=padding, pad_token=self.tokens([padding])[0])
        steps: list[Any] = [normalizers.Prepend(prompt)] if prompt else []
        if lower_case:
            steps.append(normalizers.Lowercase())
        if steps:
            backend.normalizer = normalizers.Sequence([*steps, *steps_of(backend.normalizer)])
        return str(backend.to_str())

    def locate_all(self, examples: Iterable[tuple[str, ...]]) -> Iterator[Located]:
        """Encode texts or pairs without truncation, with the offsets of the last text's tokens.

        Accents are composed first, as they are in the files that models are trained on.
        """
        rest = iter(examples)
        while chunk := list(itertools.islice(rest, CHUNK)):
            composed = [tuple(map(compose, texts)) for texts in chunk]
            encodings = self._backend.encode_batch([t if len(t) == 2 else t[0] for t in composed])
            for written, texts, encoding in zip(chunk, composed, encodings, strict=True):
                yield as_written(locate(encoding, texts, len(self.frame[1])), written[-1])

    def _encode_cut(self, texts: tuple[str, ...], max_length: int) -> tokenizers.Encoding:
        capacity = max_length - self._backend.num_special_tokens_to_add(len(texts) == 2)
        if capacity < len(texts):
            raise no_room(max_length, max_length - capacity + len(texts))
        with _CUTTING:
            self._cutter.enable_truncation(max_length, direction=self.truncation_side)
            return self._cutter.encode(texts[0], texts[1] if len(texts) == 2 else None)

    @cached_property
    def _cutter(self) -> tokenizers.Tokenizer:
        """Copy the backend, since truncation is a state of it and other threads may use it."""
        backend = self._copied_backend()
        backend.encode_special_tokens = self._backend.encode_special_tokens
        return backend

    def fingerprint(self) -> str:
        # A run stores the side even if it is the default, and must find its tokens on resuming.
        config = self._config | {"truncation_side": self.truncation_side}
        parts = self._backend.encode_special_tokens, config
        return hashlib.sha256(f"{self._backend.to_str()}{parts}".encode()).hexdigest()

    def behaviour(self) -> list[Any]:
        """Return a summary of its behaviour that survives saving again and library upgrades."""
        pair = self._backend.encode("The Café's 12 naïve  ideas!\n大型", "ALL of it")
        return [
            sorted(self._backend.get_vocab().items()),
            [pair.ids, pair.type_ids if self.gives_token_types else [], self.truncation_side],
            [self._backend.encode_special_tokens, self._config.get("chat_template"), self.end_id],
        ]

    def save(self, folder: str | Path, max_length: int | None = None) -> None:
        """Write the tokenizer's files to `folder`, for `load` and for Transformers.

        If `max_length` is given, it is stored as the length at which inputs are truncated.
        """
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self._copy_files(folder)
        write_text(folder / "tokenizer.json", self._backend.to_str())
        limit = {"model_max_length": max_length} if max_length else {}
        # Transformers notes the local paths that it has read a tokenizer from.
        kept = {k: v for k, v in self._config.items() if not k.endswith(("_file", "name_or_path"))}
        write_json(folder / "tokenizer_config.json", kept | limit)
