"""The tokenizer files of a Transformers folder, read by the `tokenizers` library."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, implementations, normalizers, processors

from nlm_jax.errors import NlmError
from nlm_jax.files import read_json

FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
)


def token_named(config: dict[str, Any], name: str) -> str | None:
    """The text of a special token, such as `eos_token`, in tokenizer_config.json."""
    token = config.get(name)
    return token["content"] if isinstance(token, dict) else token


def load_backend(folder: Path, config: dict[str, Any]) -> tokenizers.Tokenizer:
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
    specials: dict[str, Any] = {
        name: token
        for name in ("unk_token", "sep_token", "cls_token", "pad_token", "mask_token")
        if (token := token_named(config, name))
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
    if built.token_to_id("<s>") is None:  # GPT-2's, which puts nothing around a text
        built.add_special_tokens(["<|endoftext|>"])
    else:
        built.add_special_tokens(["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
        end, begin = ((token, built.get_vocab()[token]) for token in ("</s>", "<s>"))
        built.post_processor = processors.RobertaProcessing(
            end, begin, add_prefix_space=prefix_space
        )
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
