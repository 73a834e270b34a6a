"""Translation: an encoder-decoder learns to turn one text into another."""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Bool

from nlm_jax import console
from nlm_jax.config.architecture import Seq2SeqConfig
from nlm_jax.config.run import DataConfig, DecodeConfig, RunConfig, Source
from nlm_jax.config.stored import ResumeState
from nlm_jax.data.batching.packing import Placement
from nlm_jax.data.batching.token_cache import Run, TokenFile, cached_tokens
from nlm_jax.data.formats import names
from nlm_jax.data.layouts.columns import choose_columns
from nlm_jax.data.layouts.pairs import Pairs, read_pairs
from nlm_jax.data.reading import Columns, Table
from nlm_jax.decoding.generate import Tokens
from nlm_jax.errors import NlmError
from nlm_jax.hub import ModelSpec
from nlm_jax.inference.scoring import Scored
from nlm_jax.inference.text_generator import TextGenerator
from nlm_jax.tasks import next_token
from nlm_jax.tasks.base_model import base_model
from nlm_jax.tasks.batches import TrainingData
from nlm_jax.tasks.pair_rows import PairLayout
from nlm_jax.tasks.task import (
    NOTHING_HELD_OUT,
    Defaults,
    EvalResults,
    LoadedModel,
    Metrics,
    Summary,
    announced,
)
from nlm_jax.tokenizers.scripts import IDEOGRAPHS, OTHER_UNSPACED
from nlm_jax.training.interface import Batch

METRICS = ("bleu", "chrf", "loss")
PAIRS_AT_ONCE = 512
SAMPLES = 20


class SourceRows(next_token.PromptRows):
    headings: ClassVar = names.OF_TRANSLATIONS

    def text_columns(self, table: Table, config: DataConfig, usual: Columns) -> tuple[str, ...]:
        found = super().text_columns(table, config, usual)
        if not (found or config.text) and len(table.columns) == 2:
            with suppress(NlmError):  # Unless one is a row number, they are a source and a target.
                (index,), _ = choose_columns(table, config, "target", usual)
                return (str(index + 1),)
        return found


class Translations:
    """Some pairs of a token file, in which each source is followed by its target."""

    def __init__(self, tokens: TokenFile, chosen: Bool[np.ndarray, " pairs"]) -> None:
        self.tokens = tokens
        self.starts = tokens.starts.reshape(-1, 2)[chosen]
        # A target has its start and end tokens. The input lacks the one, and the output the other.
        self.lengths = tokens.lengths.reshape(-1, 2)[chosen] - [0, 1]
        self.layout = PairLayout(self.lengths)
        self.sizes = self.layout.sizes
        source_tokens, target_tokens = self.lengths.sum(0)
        self.length_ratio = float(target_tokens / source_tokens)

    def fill(self, placement: Placement, length: int) -> Batch:
        return self.layout.fill(self.tokens.ids, self.starts, self.lengths, placement, length)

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


class HeldOut(NamedTuple):
    """Pairs to score on, in tokens and in words, and how much a translation may take."""

    tokens: Translations
    texts: Sequence[tuple[str, str]]
    positions: int
    length_ratio: float


@dataclass(frozen=True)
class Translation(next_token.WritingTask):
    name: ClassVar = "translate"
    family: ClassVar = "encoder-decoder"
    default_model: ClassVar = "transformer-tiny"
    settings: ClassVar = (
        *next_token.NEXT_TOKEN_SETTINGS,
        *("data.label", "data.prefix", "eval.lowercase", "eval.tokenize"),
    )
    input_layout: ClassVar = SourceRows()

    def read(self, source: Source, options: DataConfig, usual: Columns | None = None) -> Pairs:
        return read_pairs(source, options, usual)

    def summary(self, reading: Pairs) -> Summary:
        return Summary({"text": text, "label": target} for text, target in reading.read())

    def prepare(self, config: RunConfig, resume: ResumeState) -> TrainingData:
        options = config.data
        pairs = others = announced(self.read(options.train or "", options))
        fingerprints = {"data.train": pairs.fingerprint, "data.eval": None}
        is_held_out = pairs.held_out(options.held_out_share)
        is_trained_on = ~is_held_out
        if options.eval is not None:
            others = announced(self.read(options.eval, options, pairs.columns))
            is_held_out = np.ones(others.rows, bool)
            fingerprints["data.eval"] = others.fingerprint
        references = list(itertools.compress(others.read(), is_held_out))

        texts = itertools.chain.from_iterable(itertools.compress(pairs.read(), is_trained_on))
        spec = base_model(self, config, texts, "end", resume)
        spec, length = next_token.ready_to_train(spec, config)
        prefix = spec.prefix(options.prefix)
        tokens = _tokenised(pairs, spec, prefix, length)
        train = Translations(tokens, is_trained_on)
        next_token.warn_of_unknowns(spec, [tokens])
        notes = train.describe("Training", length)
        held_out = None
        if references:
            tokens = tokens if others is pairs else _tokenised(others, spec, prefix, length)
            positions = max(length, spec.network.max_positions)
            unseen = Translations(tokens, is_held_out)
            held_out = HeldOut(unseen, references, positions, train.length_ratio)
        notes += held_out.tokens.describe("Evaluation", length) if held_out else [NOTHING_HELD_OUT]

        source_tokens, target_tokens = train.lengths.mean(0).tolist()
        return TrainingData(
            task=self,
            spec=spec,
            max_length=length,
            train=train,
            held_out=held_out,
            metric_names=METRICS,
            work=next_token.work_of(spec.network, target_tokens, source_tokens),
            fingerprints=fingerprints,
            details={
                "task": self.name,
                "text": pairs.columns.text,
                "label": pairs.columns.label,
                "max_length": length,
                "prefix": prefix,
                "length_ratio": train.length_ratio,
            },
            notes=notes,
            step_flops=train.layout.step_flops,
        )

    def defaults(self, data: TrainingData, config: RunConfig) -> Defaults:
        network = data.spec.network
        is_trained = data.spec.is_trained
        if isinstance(network, Seq2SeqConfig):
            lr = (0.2 if is_trained else 0.8) / max(network.width, 256)
        else:
            lr = (0.15 if is_trained else 0.3) / max(network.width, 128)
        settings = {
            "train.batch_tokens": 512 if is_trained else 1024,
            "train.label_smoothing": 0.1,
            "optim.beta2": 0.98,
            "optim.lr": lr,
        }
        if is_trained:
            return Defaults(settings, fewest_steps=150, epochs=(1, 10))
        return Defaults(settings, fewest_steps=3000, epochs=(3, 100))

    def evaluate(self, model: LoadedModel, rows: HeldOut) -> Metrics:
        """Decode greedily, whatever the final score uses, since this is done again and again."""
        greedy = DecodeConfig(max_new_tokens=model.config.decode.max_new_tokens)
        scores, _ = _translated(model, rows, greedy)
        return {name: scores[name] for name in METRICS}

    def results(self, model: LoadedModel, data: TrainingData, examples: int) -> EvalResults:
        spent = next_token.cost(model.module, data.work, examples)
        if data.held_out is None:
            return EvalResults(spent, {})
        config = model.config
        scores, outputs = _translated(model._replace(spec=data.spec), data.held_out, config.decode)
        sources, targets = zip(*data.held_out.texts, strict=True)
        copied = metrics(sources, targets, config.eval.lowercase, config.eval.tokenize)
        scores["baseline"] = {name: copied[name] for name in ("bleu", "chrf")}
        note = (
            f"BLEU is {scores['bleu_signature']}, with {config.decode.beams} beam(s). The "
            "curve is of greedy decoding. The training loss has label smoothing, and the "
            "evaluation loss has none."
        )
        rows = list(zip(sources, targets, outputs, strict=True))
        for_report = {
            "baseline": "copies the source",
            "note": note,
            "sample_columns": ("source", "reference", "the model's translation"),
            "samples": rows[:: -(-len(rows) // SAMPLES)],
        }
        return EvalResults(scores | spent, for_report)

    def prompt_tokens(self: Any, model: LoadedModel, text: str) -> Tokens:
        return model.spec.tokenizer.encode(model.spec.prefix(model.config.data.prefix) + text)

    def scored_tokens(self: Any, model: LoadedModel, prompt: Any, continuation: str) -> Scored:
        if not isinstance(prompt, str):
            raise NlmError(f"{model.spec.name} does not read conversations.\nGive it a text.")
        source = self.prompt_tokens(model, prompt)
        start = [model.spec.network.start_id] if source else []
        return Scored(prompt, start, self.target(model, source, continuation), source)

    def target(self: Any, model: LoadedModel, source: Tokens, text: str | None) -> Tokens:
        """Return a translation's tokens, to its end token. Without a text, the model writes one."""
        if text is None:
            generator = replace(self.generator(model), warns_of_cuts=False)
            return generator.results([source], model.config.decode)[0]
        tokenizer = model.spec.tokenizer.for_targets
        return tokenizer.frame[0] + tokenizer.encode_bare([text])[0] + model.spec.end_ids[:1]

    def evaluate_file(self, model: LoadedModel, source: Source) -> dict[str, Any]:
        spec, _, _, config = model
        positions = next_token.most_positions(model)
        pairs = announced(self.read(source, config.data, spec.columns))
        file = _tokenised(pairs, spec, spec.prefix(config.data.prefix), positions)
        tokens = Translations(file, np.ones(pairs.rows, bool))
        if cut := tokens.at_limit(positions):
            console.warn(f"{cut:,} pair(s) reach {positions} tokens, and are cut there.")
        rows = HeldOut(tokens, list(pairs.read()), positions, spec.details.get("length_ratio", 1.0))
        scores, _ = _translated(model, rows, config.decode, warns_of_cuts=True)
        return scores | {"rows": pairs.rows}


def _translated(
    model: LoadedModel, rows: HeldOut, decode: DecodeConfig, warns_of_cuts: bool = False
) -> tuple[dict[str, Any], list[str]]:
    """Translate the sources, and return the scores and the translations."""
    spec, module, _, config = model
    generator = TextGenerator(spec, module, rows.positions, rows.length_ratio, warns_of_cuts)
    outputs = generator.texts(rows.tokens.sources(), decode)
    targets = [target for _, target in rows.texts]
    scores = metrics(outputs, targets, config.eval.lowercase, config.eval.tokenize)
    return scores | {"loss": next_token.mean_loss(model, rows.tokens)}, outputs


def _tokenised(pairs: Pairs, spec: ModelSpec, prefix: str, max_length: int) -> TokenFile:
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


TASK = Translation()
