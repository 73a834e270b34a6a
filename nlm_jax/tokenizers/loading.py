"""The tokenizer files of a Transformers folder, read by the `tokenizers` library."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from nlm_jax import console
from nlm_jax.errors import NlmError, listing
from nlm_jax.files import read_json
from nlm_jax.tokenizers import classes
from nlm_jax.tokenizers.classes import Config, token_named

FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    # These are only passed on, for Transformers 4.
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    # These are read where there is no tokenizer.json.
    "spm.model",
    "source.spm",
    "target.spm",
)
UNREACHABLE = -1e9  # the score of a piece that only the other language's model has
KNOWN_ENDINGS = ("_token", "_tokens", "_file")  # The last has no effect.
FOLLOWED = """
    add_prefix_space added_tokens_decoder chat_template clean_up_tokenization_spaces do_lower_case
    legacy max_len model_input_names model_max_length strip_accents tokenize_chinese_chars
    split_by_punct tokenizer_class truncation_side
"""
NO_EFFECT = """
    vocab_size
    backend do_basic_tokenize errors extra_ids is_local local_files_only max_length name_or_path
    never_split pad_to_multiple_of pad_token_type_id padding_side processor_class sp_model_kwargs
    stride trim_offsets truncation_strategy fast use_default_system_prompt use_fast
    source_lang target_lang separate_vocabs unk_id vocab_type
"""


def stated_config(folder: Path) -> Config:
    config = _json_in(folder, "tokenizer_config.json")
    if (template := folder / "chat_template.jinja").exists():
        config["chat_template"] = template.read_text(encoding="utf-8")
    return config


def whole_config(folder: Path) -> Config:
    """Return the config, with what only its class, special_tokens_map.json or config.json says."""
    config = stated_config(folder)
    model = _json_in(folder, "config.json")
    known = FOLLOWED.split() + NO_EFFECT.split()
    unknown = [key for key in config if key not in known and not key.endswith(KNOWN_ENDINGS)]
    stated = config.get("tokenizer_class") or model.get("tokenizer_class")
    model_type = str(model.get("model_type"))
    config["tokenizer_class"] = (
        classes.ALWAYS.get(model_type) or stated or _usual_class(folder, model_type)
    )
    if model.get("model_type") == "mistral" and str(stated).startswith("Llama"):
        config["tokenizer_class"] = classes.GENERIC  # Transformers runs this one as it is stored.
    if (kind := classes.class_of(config)) is None:
        if not (folder / "tokenizer.json").exists():
            raise NlmError(
                f"{folder}: the tokenizer_class is {stated}, which is not supported.\n"
                "Choose a model that has a tokenizer.json."
            )
        unknown.append(f"tokenizer_class={stated}")
    if unknown:
        console.warn(f"{folder}: tokenizer_config.json has unknown fields: {listing(unknown)}.")
    if config.get("separate_vocabs"):
        raise NlmError(f"{folder}: separate_vocabs is not supported.\nChoose another model.")
    if config.get("truncation_side", "right") not in ("left", "right"):
        raise NlmError(f"{folder}: the tokenizer's truncation_side must be left or right.")
    older = _json_in(folder, "special_tokens_map.json")
    config = older | config if "added_tokens_decoder" in config else config | older
    return (kind.defaults if kind else {}) | config


def _usual_class(folder: Path, model_type: str) -> str:
    if model_type in classes.BY_MODEL_TYPE:
        return f"{classes.BY_MODEL_TYPE[model_type]}Tokenizer"
    if (folder / "tokenizer.json").exists():
        return classes.GENERIC
    words = _json_in(folder, "vocab.json")
    is_roberta = "<s>" in words and "<|endoftext|>" not in words
    return f"{'Roberta' if is_roberta else 'GPT2' if words else 'Bert'}Tokenizer"


def _json_in(folder: Path, name: str) -> Config:
    return read_json(folder / name) if (folder / name).exists() else {}


def load_backend(
    folder: Path, config: Config, *, as_stored: bool = False, for_targets: bool = False
) -> tokenizers.Tokenizer:
    """Load a folder's tokenizer. With `as_stored`, the config leaves tokenizer.json as it is."""
    present = [name for name in LOADERS if (folder / name).exists()]
    if not present or (present[0] == "vocab.json" and not (folder / "merges.txt").exists()):
        raise NlmError(
            f"{folder} has no tokenizer.json, vocab.txt, or vocab.json with merges.txt.\n"
            "Save the model's tokenizer there: Transformers' save_pretrained writes tokenizer.json."
        )
    name = "target.spm" if for_targets else present[0]
    try:
        backend = _from_marian(folder / name) if for_targets else LOADERS[name](folder / name)
        # A file may carry the padding and truncation of its last use.
        config.setdefault("truncation_side", (backend.truncation or {}).get("direction", "right"))
        backend.no_padding()
        backend.no_truncation()
        if name != "tokenizer.json":
            _finish(backend, folder, config)
        elif not as_stored:
            _add_tokens(backend, folder, config)
            classes.follow_class(backend, config)
    except Exception as error:  # the library raises no narrower class
        message = f"{folder / name} cannot be read: {error}.\nCopy or download it again."
        raise NlmError(message) from error
    return backend


def wordpiece_backend(model: models.WordPiece) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def _from_bpe_merges(path: Path) -> tokenizers.Tokenizer:
    return byte_backend(models.BPE.from_file(str(path), str(path.with_name("merges.txt"))))


def byte_backend(model: models.BPE) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _finish(backend: tokenizers.Tokenizer, folder: Path, config: Config) -> None:
    """Give a bare vocabulary the special tokens and the frame that its config names."""
    if isinstance(backend.model, models.WordPiece):
        backend.model.unk_token = token_named(config, "unk_token") or "[UNK]"
    _add_tokens(backend, folder, config)
    named = [(name, token_named(config, name) or "") for name in ("bos_token", "eos_token")]
    frame = ([(t, backend.token_to_id(t))] if config.get(f"add_{n}") else [] for n, t in named)
    backend.post_processor = classes.template(*frame)
    classes.follow_class(backend, config)


def _add_tokens(backend: tokenizers.Tokenizer, folder: Path, config: Config) -> None:
    def token_of(stated: str | dict[str, Any], **flags: bool) -> AddedToken:
        fields: Any = {"content": stated} if isinstance(stated, str) else stated
        return AddedToken(**{k: v for k, v in (fields | flags).items() if k != "__type"})

    def is_new(token: AddedToken) -> bool:
        return token.content not in {t.content for t in backend.get_added_tokens_decoder().values()}

    if listed := config.get("added_tokens_decoder"):
        backend.add_tokens([token_of(listed[index]) for index in sorted(listed, key=int)])
    else:  # the older way to list them
        older = _json_in(folder, "added_tokens.json")
        backend.add_tokens([*filter(is_new, map(token_of, sorted(older, key=older.__getitem__)))])
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    named = classes.named_tokens(config)
    if config["tokenizer_class"] == classes.GENERIC:  # Ours is ordinary, so that decoding shows it.
        named.pop("unk_token", None)
    usual = (classes.class_of(config) or classes.TokenizerClass({})).defaults.values()
    for stated in (*named.values(), *(extra.values() if isinstance(extra, dict) else extra)):
        token = token_of(stated, special=True)
        is_absent = stated in usual and backend.token_to_id(token.content) is None
        if is_new(token) and not is_absent:
            backend.add_special_tokens([token])


def _from_spm(path: Path) -> tokenizers.Tokenizer:
    model = _unigram_model(path)
    scored = [(piece.piece, piece.score) for piece in model.pieces]
    backend = _unigram_backend(model, scored, model.trainer_spec.unk_id)
    backend.add_special_tokens([p.piece for p in model.pieces if p.type == p.CONTROL])
    backend.add_special_tokens(["[MASK]"])  # which in DeBERTa-v3 comes after the file's pieces
    return backend


def _from_marian(path: Path) -> tokenizers.Tokenizer:
    """Load one language's model, with the ids that vocab.json gives the pieces of both."""
    model = _unigram_model(path)
    ids = read_json(path.with_name("vocab.json"))
    scores = {piece.piece: piece.score for piece in model.pieces if piece.type == piece.NORMAL}
    pieces = sorted(ids, key=ids.__getitem__)
    rarest = min(scores.values())
    if [ids[piece] for piece in pieces] != list(range(len(ids))):
        raise ValueError("the ids of vocab.json do not count from 0")
    # A character that only the other language has is still found in the vocabulary.
    scored = [(p, scores.get(p, rarest - 10 if len(p) == 1 else UNREACHABLE)) for p in pieces]
    backend = _unigram_backend(model, scored, ids["<unk>"])
    languages = (piece for piece in pieces if piece.startswith(">>") and piece.endswith("<<"))
    backend.add_tokens([AddedToken(code, normalized=False) for code in languages])
    return backend


def _unigram_model(path: Path) -> Any:
    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())  # type: ignore[attr-defined]
    if model.trainer_spec.model_type != model.trainer_spec.UNIGRAM:
        raise ValueError("it is not a unigram model")
    return model


def _unigram_backend(
    model: Any, scored: list[tuple[str, float]], unknown: int
) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.Unigram(scored, unknown))
    if table := model.normalizer_spec.precompiled_charsmap:
        backend.normalizer = normalizers.Precompiled(table)
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = decoders.Metaspace()
    return backend


# The first of these files that a folder has is the one that is read.
LOADERS: dict[str, Callable[[Path], tokenizers.Tokenizer]] = {
    "tokenizer.json": lambda path: tokenizers.Tokenizer.from_file(str(path)),
    "source.spm": _from_marian,
    "spm.model": _from_spm,
    "vocab.txt": lambda path: wordpiece_backend(models.WordPiece.from_file(str(path))),
    "vocab.json": _from_bpe_merges,
}
