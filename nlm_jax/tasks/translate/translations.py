"""Translation: sources and targets packed side by side, and sacreBLEU."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool

from nlm_jax.config.architecture import NetworkConfig
from nlm_jax.data.batching.packing import Placement, Shape, lay_out
from nlm_jax.data.batching.token_cache import Run, TokenFile, cached_tokens
from nlm_jax.data.layouts.pairs import Pairs
from nlm_jax.hub import ModelSpec
from nlm_jax.models.cost import training_flops
from nlm_jax.tokenizers.scripts import IDEOGRAPHS, OTHER_UNSPACED
from nlm_jax.training.interface import Batch

METRICS = ("bleu", "chrf", "loss")
PAIRS_AT_ONCE = 512


class Translations:
    """Some pairs of a token file, in which each source is followed by its target."""

    def __init__(self, tokens: TokenFile, chosen: Bool[np.ndarray, " pairs"]) -> None:
        self.tokens = tokens
        self.starts = tokens.starts.reshape(-1, 2)[chosen]
        # A target has its start and end tokens. The input lacks the one, and the output the other.
        self.lengths = tokens.lengths.reshape(-1, 2)[chosen] - [0, 1]
        # The two sides' rows are as long as they need to be on average, so one size for each pair
        # says whether it fits in both. The floor keeps one lopsided pair from stretching every row.
        totals, longest = self.lengths.sum(0), self.lengths.max(0)
        self.shares = np.maximum(totals / totals.max(), longest / (2 * longest.max()))
        self.length_ratio = float(totals[1] / totals[0])
        self.sizes = np.ceil(self.lengths / self.shares).max(1).astype(np.int32)

    def fill(self, placement: Placement, length: int) -> Batch:
        def side(values: np.ndarray, at: int) -> tuple[np.ndarray, np.ndarray]:
            row = math.ceil(length * self.shares[at])
            return lay_out(values, self.starts[:, at], self.lengths[:, at], placement, row)

        stored = self.tokens.ids
        names = "source_ids", "source_segments", "ids", "segments"
        inputs = dict(zip(names, (*side(stored, 0), *side(stored, 1)), strict=True))
        targets, segments = side(stored[1:], 1)
        return {"inputs": inputs, "targets": targets, "weights": (segments != 0).astype(np.float32)}

    def step_flops(self, network: NetworkConfig, shape: Shape) -> float:
        """Return the FLOPs of training on a batch of this shape."""
        source, target = self.shares * shape.length
        return shape.rows * float(training_flops(network, target, source))

    def sources(self) -> list[list[int]]:
        """Return the tokens of each source."""
        stored = self.tokens.ids
        spans = zip(self.starts[:, 0], self.lengths[:, 0], strict=True)
        return [stored[start : start + length].tolist() for start, length in spans]

    def at_limit(self, max_length: int) -> int:
        """Count the pairs with a side that has been cut, or only just fits."""
        return int((self.lengths.max(1) >= max_length).sum())

    def describe(self, use: str, max_length: int) -> list[str]:
        """Say how many pairs there are for this use, and how long they are."""
        source, target = self.lengths.mean(0)
        return [
            f"{use} on {len(self.sizes):,} pairs, of {source:.1f} and {target:.1f} tokens "
            "on average",
            f"  {self.at_limit(max_length):,} reach the limit of {max_length} tokens, "
            "and are cut there",
        ]


def tokenised(pairs: Pairs, spec: ModelSpec, prefix: str, max_length: int) -> TokenFile:
    """Tokenise each source and its target, or find their tokens in the cache."""
    tokenizer = spec.tokenizer
    before, after = tokenizer.frame
    start, end = spec.network.start_id, spec.end_ids[:1]
    capacity = max(1, max_length - len(before + after))
    kept = slice(-capacity, None) if tokenizer.truncation_side == "left" else slice(capacity)

    def runs() -> Iterator[Run]:
        rest = iter(pairs.read())
        while some := list(itertools.islice(rest, PAIRS_AT_ONCE)):
            sources = tokenizer.encode_bare(prefix + source for source, _ in some)
            targets = tokenizer.for_targets.encode_bare(target for _, target in some)
            for source, target in zip(sources, targets, strict=True):
                yield before + source[kept] + after, True
                # A target that is cut gets no end token, which would teach the model to stop there.
                yield [start, *(before + target + end)[:max_length]], True

    key = "translate", pairs.fingerprint, tokenizer.fingerprint(), prefix, max_length, start, end
    return spec.checked_file(cached_tokens(key, runs(), tokenizer.vocab_size))


def bleu_tokenizer(references: Sequence[str]) -> str:
    """Choose sacreBLEU's tokenizer. The usual one takes a Chinese sentence for one word."""
    text = "".join(references[:: 1 + len(references) // 1000])
    letters = sum(map(str.isalpha, text))
    ideographs, others = (len(re.findall(f"[{s}]", text)) for s in (IDEOGRAPHS, OTHER_UNSPACED))
    if ideographs + others <= letters / 5:
        return "13a"
    # Its tokenizer for Japanese needs a dictionary to be installed, and Thai has none.
    return "char" if others > ideographs / 10 else "zh"


def metrics(
    outputs: Sequence[str], references: Sequence[str], lowercase: bool, tokenize: str | None = None
) -> dict[str, Any]:
    """Return corpus BLEU and chrF (Post 2018), with signatures that say how they were computed."""
    from sacrebleu.metrics import BLEU, CHRF  # slow to import

    bleu = BLEU(lowercase=lowercase, force=True, tokenize=tokenize or bleu_tokenizer(references))
    scorers = {"bleu": bleu, "chrf": CHRF(lowercase=lowercase)}
    scores = {name: s.corpus_score(outputs, [references]).score for name, s in scorers.items()}
    return scores | {f"{name}_signature": str(s.get_signature()) for name, s in scorers.items()}


def bleu_by_length(
    sources: Sequence[str], outputs: Sequence[str], references: Sequence[str]
) -> list[dict[str, Any]]:
    """Return lower-cased BLEU in up to five groups of about one size, by the source's words."""
    words = np.array([len(source.split()) for source in sources])
    groups = np.searchsorted(np.quantile(words, [0.2, 0.4, 0.6, 0.8]), words)
    found = []
    for chosen in (np.flatnonzero(groups == group).tolist() for group in np.unique(groups)):
        bleu = metrics([outputs[n] for n in chosen], [references[n] for n in chosen], True)["bleu"]
        span = f"{words[chosen].min()} to {words[chosen].max()}"
        found.append({"words": span, "sentences": len(chosen), "bleu": bleu})
    return found
