"""The tokenizer of a Transformers folder, run by the `tokenizers` library."""

import shutil
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import AddedToken, implementations, normalizers, processors

from nlm_jax.errors import NlmError
from nlm_jax.files import read_json, write_json
from nlm_jax.tokenizers.encoded import Encoded

FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
)
CHUNK = 512  # the library's objects take kilobytes for each text, so few are held at once


class PretrainedTokenizer:
    """WordPiece, byte-level BPE or unigram: whichever the folder holds."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        config = folder / "tokenizer_config.json"
        self._config = read_json(config) if config.exists() else {}
        self._backend = _load_backend(folder, self._config)

    @property
    def vocab_size(self) -> int:
        return int(self._backend.get_vocab_size())

    def encode(self, text: str, pair: str | None = None) -> list[int]:
        """The ids of a text or a pair, with the model's special tokens around them."""
        return list(self._backend.encode(text, pair).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(list(ids)))

    def tokens(self, ids: Sequence[int]) -> list[str]:
        """The vocabulary's entry for each id."""
        return [self._backend.id_to_token(int(index)) or "" for index in ids]

    def encode_all(self, examples: Sequence[tuple[str, ...]], max_length: int) -> Encoded:
        """Encode texts or pairs, cutting the longer text's end where one exceeds `max_length`."""
        ids, types, lengths, truncated = array("i"), array("b"), array("i"), array("b")
        for start in range(0, len(examples), CHUNK):
            chunk = examples[start : start + CHUNK]
            inputs = [texts if len(texts) == 2 else texts[0] for texts in chunk]
            for texts, encoding in zip(chunk, self._backend.encode_batch_fast(inputs), strict=True):
                truncated.append(len(encoding) > max_length)
                if truncated[-1]:
                    encoding = self._encode_cut(texts, max_length)
                ids.extend(encoding.ids)
                types.extend(encoding.type_ids)
                lengths.append(len(encoding))
        return Encoded(np.array(ids), np.array(types), np.array(lengths), np.array(truncated, bool))

    def _encode_cut(self, texts: tuple[str, ...], max_length: int) -> tokenizers.Encoding:
        room = max_length - self._backend.num_special_tokens_to_add(len(texts) == 2)
        if room < len(texts):
            raise NlmError(
                f"data.max_length is {max_length}, which leaves no room beside the special tokens."
                f"\nSet it to at least {max_length - room + len(texts)}."
            )
        self._backend.enable_truncation(max_length)
        try:
            return self._backend.encode(texts[0], texts[1] if len(texts) == 2 else None)
        finally:
            self._backend.no_truncation()

    def save(self, folder: Path, max_length: int) -> None:
        """Write the files with which Transformers tokenises, and truncates, as we do."""
        for name in FILES:
            if (self._folder / name).exists():
                shutil.copyfile(self._folder / name, folder / name)
        self._backend.save(str(folder / "tokenizer.json"), pretty=False)
        config = self._config | {"model_max_length": max_length, "truncation_side": "right"}
        write_json(folder / "tokenizer_config.json", config)


def _load_backend(folder: Path, config: dict[str, Any]) -> tokenizers.Tokenizer:
    if (folder / "tokenizer.json").exists():
        name, load = "tokenizer.json", _from_json
    elif (folder / "vocab.txt").exists():
        name, load = "vocab.txt", _from_wordpiece_vocabulary
    elif (folder / "vocab.json").exists() and (folder / "merges.txt").exists():
        name, load = "vocab.json", _from_bpe_merges
    else:
        raise NlmError(
            f"{folder} has no tokenizer.json, vocab.txt, or vocab.json with merges.txt.\n"
            "Save the model's tokenizer there: Transformers' save_pretrained writes tokenizer.json."
        )
    try:
        backend = load(folder / name, config)
    except Exception as error:  # the library raises no narrower class
        message = f"{folder / name} cannot be read: {error}.\nCopy or download it again."
        raise NlmError(message) from error
    # A file may carry the padding and truncation of its last use.
    backend.no_padding()
    backend.no_truncation()
    return backend


def _from_json(path: Path, config: dict[str, Any]) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer.from_file(str(path))
    # Where the two files disagree on letter case, Transformers follows the config.
    if isinstance(backend.normalizer, normalizers.BertNormalizer) and "do_lower_case" in config:
        backend.normalizer.lowercase = config["do_lower_case"]
    return backend


def _from_wordpiece_vocabulary(path: Path, config: dict[str, Any]) -> tokenizers.Tokenizer:
    specials = {
        name: token["content"] if isinstance(token := config[name], dict) else token
        for name in ("unk_token", "sep_token", "cls_token", "pad_token", "mask_token")
        if config.get(name)
    }
    built = implementations.BertWordPieceTokenizer(
        str(path),
        lowercase=config.get("do_lower_case", True),
        strip_accents=config.get("strip_accents"),
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        **specials,
    )
    return _with_added_tokens(built, path.parent, config)


def _from_bpe_merges(path: Path, config: dict[str, Any]) -> tokenizers.Tokenizer:
    prefix_space = config.get("add_prefix_space", False)
    merges = path.with_name("merges.txt")
    built = implementations.ByteLevelBPETokenizer(str(path), str(merges), prefix_space)
    built.add_special_tokens(["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
    end, begin = ((token, built.get_vocab()[token]) for token in ("</s>", "<s>"))
    built.post_processor = processors.RobertaProcessing(end, begin, add_prefix_space=prefix_space)
    return _with_added_tokens(built, path.parent, config)


def _with_added_tokens(
    built: implementations.BaseTokenizer, folder: Path, config: dict[str, Any]
) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer.from_str(built.to_str())
    added = {int(i): AddedToken(**t) for i, t in config.get("added_tokens_decoder", {}).items()}
    if not added and (folder / "added_tokens.json").exists():  # the older way to list them
        added = {i: AddedToken(t) for t, i in read_json(folder / "added_tokens.json").items()}
    backend.add_tokens([added[index] for index in sorted(added)])
    return backend
