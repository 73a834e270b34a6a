"""Any model at work as a feature extractor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float

from nlm_jax import console
from nlm_jax.config.networks import Word2VecConfig
from nlm_jax.config.run import RunConfig
from nlm_jax.errors import BadText, NlmError, listing
from nlm_jax.hub.folder import ModelFolder
from nlm_jax.tasks.embedding import normalized, vectors_for
from nlm_jax.tokenizers.encoded import Encoded
from nlm_jax.tokenizers.words import FIRST_WORD

LONGEST = 1024  # tokens, where the folder states no limit but its positions, which may be millions


def embed(
    folder: ModelFolder, module: Any, mesh: Mesh, texts: Sequence[str], config: RunConfig
) -> tuple[list[Float[np.ndarray, "*tokens width"]], Encoded]:
    """Each text's vector, or those of its tokens, and the tokens that were read."""
    asked, usual, layers = config.embed, folder.sentence_settings, folder.config.network.layers
    if not -layers - 1 <= asked.layer <= layers:
        raise NlmError(
            f"embed.layer is {asked.layer}, but {folder.name} has {layers} layers.\n"
            f"Give 0 for the embeddings, 1 to {layers} for a block, or count back from -1."
        )
    if usual.unsupported and asked.pooling is None:
        raise NlmError(
            f"{folder.name} makes its vectors with {listing(usual.unsupported)}, which is not "
            "supported.\nFor the Transformer's own vectors, set embed.pooling."
        )
    encoded, pooling = _encoded(folder, texts, config), asked.pooling or usual.pooling
    if not texts:
        return [], encoded
    vectors = vectors_for(module, encoded, asked.layer % (layers + 1), pooling, mesh)
    normalize = (
        usual.normalize and pooling != "none" if asked.normalize is None else asked.normalize
    )
    return list(map(normalized, vectors)) if normalize else vectors, encoded


def _encoded(folder: ModelFolder, texts: Sequence[str], config: RunConfig) -> Encoded:
    usual, positions = folder.sentence_settings, folder.config.network.max_positions
    longest = min(LONGEST, folder.tokenizer.max_length or LONGEST)
    stated = usual.max_length or folder.details.get("max_length", longest)
    max_length = config.data.max_length or min(stated, positions)
    prefix = folder.prefix(config.data.prefix, usual.prompt)
    texts = [(prefix + text).lower() if usual.lower_case else prefix + text for text in texts]
    encoded = folder.encode([(text,) for text in texts], max_length)
    console.warn_of(encoded.truncated.sum(), f"text(s) were cut to {max_length} tokens.")
    if isinstance(folder.config.network, Word2VecConfig):
        return _known_words(encoded, texts)
    if not encoded.lengths.all():
        empty = int(encoded.lengths.argmin())
        raise BadText(empty, texts[empty], "has no tokens.\nFill it in, or remove it.")
    return encoded


def _known_words(encoded: Encoded, texts: Sequence[str]) -> Encoded:
    """The others have no vector, and so no part in a mean."""
    known = encoded.ids >= FIRST_WORD
    owners = np.arange(len(encoded)).repeat(encoded.lengths)
    lengths = np.bincount(owners[known], minlength=len(encoded)).astype(np.int32)
    if not lengths.all():
        fewest = int(lengths.argmin())
        remedy = "Remove it, or train on text that has its words."
        raise BadText(fewest, texts[fewest], f"has no word with a vector.\n{remedy}")
    unknown = (~known).sum() - len(encoded)  # each text has a start token
    console.warn_of(unknown, "word(s) have no vector, and are left out.")
    return Encoded(encoded.ids[known], encoded.types[known], lengths, encoded.truncated)
