"""Published tokenizers that come only as SentencePiece's own files: DeBERTa's and Marian's."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from nlm_jax.files import read_json

UNREACHABLE = -1e9  # the score of a piece that only the other language's model has


def from_spm(path: Path) -> tokenizers.Tokenizer:
    model = _unigram_model(path)
    scored = [(piece.piece, piece.score) for piece in model.pieces]
    backend = _backend(model, scored, model.trainer_spec.unk_id)
    backend.add_special_tokens([p.piece for p in model.pieces if p.type == p.CONTROL])
    backend.add_special_tokens(["[MASK]"])  # which in DeBERTa-v3 comes after the file's pieces
    return backend


def from_marian(path: Path) -> tokenizers.Tokenizer:
    """Each language has a model that splits its text, and vocab.json numbers the pieces of both."""
    model, ids = _unigram_model(path), read_json(path.with_name("vocab.json"))
    scores = {piece.piece: piece.score for piece in model.pieces if piece.type == piece.NORMAL}
    pieces, rarest = sorted(ids, key=ids.__getitem__), min(scores.values())
    if [ids[piece] for piece in pieces] != list(range(len(ids))):
        raise ValueError("the ids of vocab.json do not count from 0")
    # A character that only the other language has is still found in the vocabulary.
    scored = [(p, scores.get(p, rarest - 10 if len(p) == 1 else UNREACHABLE)) for p in pieces]
    backend = _backend(model, scored, ids["<unk>"])
    languages = (piece for piece in pieces if piece.startswith(">>") and piece.endswith("<<"))
    backend.add_tokens([AddedToken(code, normalized=False) for code in languages])
    return backend


def _unigram_model(path: Path) -> Any:
    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())  # type: ignore[attr-defined]
    if model.trainer_spec.model_type != model.trainer_spec.UNIGRAM:
        raise ValueError("it is not a unigram model")
    return model


def _backend(model: Any, scored: list[tuple[str, float]], unknown: int) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.Unigram(scored, unknown))
    if table := model.normalizer_spec.precompiled_charsmap:
        backend.normalizer = normalizers.Precompiled(table)
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.Metaspace()
    return backend
