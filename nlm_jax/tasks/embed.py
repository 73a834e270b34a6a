"""Contrastive training of text embeddings on pairs, with in-batch negatives.

Each first text must pick out its own second text from those of the whole batch (Henderson et al.
2017). The model is saved as a sentence-transformers folder.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nlm_jax import console, hub, ops
from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.config.run import DataConfig, RunConfig, Source
from nlm_jax.config.stored import ResumeState
from nlm_jax.data.batching.packing import EMPTY, Lengths, Placement, fill
from nlm_jax.data.formats import names
from nlm_jax.data.formats.locations import only
from nlm_jax.data.formats.sources import open_tables
from nlm_jax.data.layouts.columns import find_column
from nlm_jax.data.layouts.examples import Dataset, Example, dataset_of
from nlm_jax.data.layouts.inputs import Texts
from nlm_jax.data.layouts.matches import HEADINGS, read_matches
from nlm_jax.data.reading import Columns, Table
from nlm_jax.data.split import grouped, stratified_split
from nlm_jax.errors import NlmError, excerpts
from nlm_jax.evaluation.metrics import pearson, spearman
from nlm_jax.hub import ModelSpec
from nlm_jax.hub.sentence_settings import SentenceSettings, through
from nlm_jax.inference.embedding import encode, sentence_settings, unit_vectors
from nlm_jax.kernels.random_bits import split_key
from nlm_jax.models import pool
from nlm_jax.models.cost import training_flops
from nlm_jax.parameters import AuxiliaryLoss
from nlm_jax.tasks.base_model import base_model
from nlm_jax.tasks.batches import TrainingData
from nlm_jax.tasks.task import (
    COMMON_SETTINGS,
    NOTHING_HELD_OUT,
    Defaults,
    EvalResults,
    LoadedModel,
    Metrics,
    Prediction,
    Summary,
    Task,
    announced,
    fine_tuning_rate,
)
from nlm_jax.tokenizers.encoded import Encoded
from nlm_jax.training.interface import Batch, Work

SCALE = 20.0  # Cosines are multiplied by this before the softmax, so its temperature is 0.05.
ABSENT = -1e9  # the logit of a text that is no candidate
MOST_HELD_OUT = 2000  # pairs, since each is compared with all the others
NO = {"0", "0.0", "-1", "no", "n", "false"}
GRADES = NO | {"yes", "y", "true", *"12345", "1.0"}


@dataclass(frozen=True)
class Pairs:
    """Pairs and their hard negatives, in tokens. Each distinct text is encoded once."""

    texts: Int[np.ndarray, "pairs texts"]  # indices into `encoded`, or EMPTY
    encoded: Encoded
    grades: Float[np.ndarray, " pairs"] | None
    settings: SentenceSettings

    @property
    def sizes(self) -> Lengths:
        return np.where(self.texts == EMPTY, 0, self.encoded.lengths[self.texts]).sum(1)

    def fill(self, placement: Placement, length: int) -> Batch:
        """Lay out these pairs. The targets number the texts, each of which begins at its start."""
        used = placement != EMPTY
        texts = np.where(used[..., None], self.texts[placement], EMPTY)
        inputs = fill(self.encoded, texts.reshape(len(texts), -1), length)
        starts = inputs.pop("starts")
        return {"inputs": inputs, "starts": starts, "targets": texts, "weights": np.float32(used)}

    def vectors(self, model: LoadedModel) -> Float[np.ndarray, "texts width"]:
        return unit_vectors(model.spec, model.module, model.mesh, self.encoded, self.settings)

    def cosines(self, model: LoadedModel) -> Float[np.ndarray, " pairs"]:
        return self.vectors(model)[self.texts[:, :2]].prod(1).sum(-1)


@dataclass(frozen=True)
class Embed(Task):
    name: ClassVar = "embed"
    purpose: ClassVar = "embed texts"
    network: ClassVar = TransformerConfig
    settings: ClassVar = (*COMMON_SETTINGS, "data.label", "data.prefix")
    inference_settings: ClassVar = ("embed.pooling",)

    sentence: SentenceSettings | None = None  # how a run makes its vectors
    micro_batches: int = 1  # The trainer's own would hide negatives from one another.

    def read(self, source: Source, options: DataConfig, usual: Columns | None = None) -> Dataset:
        """Read pairs that match or, where a column grades them, pairs with their scores."""
        tables = _tables(source, options)
        if not (grades := _grades(tables[0], options)):
            dataset = read_matches(only(source), tables, options, usual)
            if not _can_be_ranked(dataset.examples):
                raise NlmError(
                    f"{dataset.source}: one column has only one text, so nothing can be ranked.\n"
                    "Give pairs of different texts."
                )
            return dataset
        options = replace(options, label=grades)
        dataset = dataset_of(only(source), tables, options, "score", usual and Columns(usual.text))
        if len(dataset.columns.text) != 2:
            raise NlmError(f"{dataset.source} gives one text in each row.\nGive --text twice.")
        return dataset

    def summary(self, reading: Dataset) -> Summary:
        return Summary(
            {"text": first, "pair": second, "label": label} | ({"negatives": hard} if hard else {})
            for (first, second, *hard), label, *_ in reading.examples
        )

    def check_settings(self, config: RunConfig) -> None:
        if config.embed.pooling == "none" or config.embed.layer != -1:
            raise NlmError(
                "Pairs are compared by one vector of the last layer for each text.\n"
                "Leave out embed.layer, and give embed.pooling a value other than none."
            )
        if config.train.batch_size == 1:
            raise NlmError("A batch of one pair has no negatives.\nRaise train.batch_size.")

    def prepare(self, config: RunConfig, resume: ResumeState) -> TrainingData:
        dataset = announced(_training_pairs(config.data))
        if resume.stored and not resume.reads_hard_negatives:
            dataset = _without_negatives(dataset, resume.stored["fingerprints"]["data.train"])
        fingerprints = {"data.train": dataset.fingerprint(), "data.eval": None}
        if config.data.eval is None:
            train, held_out = _divided(dataset.examples, config.data.held_out_share, resume)
        else:
            other = announced(self.read(config.data.eval, config.data, dataset.columns))
            train, held_out = dataset.examples, other.examples
            fingerprints["data.eval"] = other.fingerprint()
        if not _can_be_ranked(train):
            raise NlmError(
                f"{dataset.source}: one column has only one text, so no pair has a negative.\n"
                "Give pairs of different texts, or choose their columns with --text."
            )
        every_text = (text for example in train for text in example.texts)
        spec = base_model(self, config, every_text, "both", resume)
        sentence = sentence_settings(spec, config)._replace(normalize=True)
        max_length = sentence.max_length or 0
        pairs = self.encode(train, spec, sentence)
        scored = self.encode(held_out, spec, sentence) if held_out else None
        is_graded = scored is not None and scored.grades is not None
        tokens = float(pairs.sizes.mean())
        cut = pairs.encoded.truncated
        return TrainingData(
            task=replace(self, sentence=sentence),
            spec=spec,
            max_length=max_length,
            train=pairs,
            held_out=scored,
            metric_names=("spearman", "pearson") if is_graded else ("mrr", "accuracy", "loss"),
            work=Work(tokens, training_flops(spec.network, tokens, with_logits=0)),
            fingerprints=fingerprints,
            details={"task": self.name, "text": dataset.columns.text, "max_length": max_length},
            notes=[
                f"Training on {len(train):,} pairs, with {sentence.pooling} pooling",
                f"  {cut.mean():.1%} of texts truncated ({cut.sum():,}) at {max_length} tokens",
                f"Evaluation on {len(held_out):,} pairs" if held_out else NOTHING_HELD_OUT,
            ],
            rereads_weights=True,
        )

    def encode(
        self, examples: Sequence[Example], spec: ModelSpec, sentence: SentenceSettings
    ) -> Pairs:
        """Tokenise one or more examples, with the prompts for queries and for passages."""
        prompts = sentence.pair_prompts or (sentence.prompt, sentence.prompt)
        numbers: dict[str, int] = {}
        texts = np.full((len(examples), max(len(e.texts) for e in examples)), EMPTY, np.int32)
        for row, example in zip(texts, examples, strict=True):
            for at, text in enumerate(example.texts):
                row[at] = numbers.setdefault(prompts[min(at, 1)] + text, len(numbers))
        encoded = encode(spec, list(numbers), sentence._replace(prompt=""))
        grades = None if examples[0].label is None else np.array([e.label for e in examples])
        return Pairs(texts, encoded, grades, sentence)

    def defaults(self, data: TrainingData, config: RunConfig) -> Defaults:
        settings = {
            "train.batch_size": min(64, len(data.train.sizes)),
            "train.keep_best": bool(config.train.metric or config.train.patience),
            "optim.lr": fine_tuning_rate(data.spec.network.width),
            "optim.beta2": 0.999,
        }
        return Defaults(settings, fewest_steps=100, epochs=(1, 5 if data.spec.is_trained else 50))

    def for_run(self, config: RunConfig) -> Self:
        return replace(self, micro_batches=config.train.accumulate or 1)

    def loss(
        self, module: Any, batch: Batch, key: PRNGKeyArray | None
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        sentence = self.sentence or SentenceSettings()
        rows = batch["inputs"], batch["starts"]
        if self.micro_batches == 1:
            vectors = _pooled(module, *rows, sentence.pooling, key)
        else:
            vectors = _pooled_in_parts(module, *rows, sentence.pooling, key, self.micro_batches)
        vectors = through(sentence.dense, vectors)[..., : sentence.dimensions]
        texts = batch["targets"].reshape(-1, batch["targets"].shape[-1])
        return contrastive_loss(vectors.reshape(*texts.shape, -1), texts, batch["weights"].ravel())

    def evaluate(self, model: LoadedModel, rows: Pairs) -> Metrics:
        """Score how well cosines follow the pairs' grades or, without grades, find each match."""
        if rows.grades is None:
            return _retrieval_scores(rows.vectors(model), rows.texts)
        both = rows.cosines(model), rows.grades
        return {"spearman": spearman(*both), "pearson": pearson(*both)}

    def results(self, model: LoadedModel, data: TrainingData, examples: int) -> EvalResults:
        if data.held_out is None:
            return EvalResults({}, {})
        scores = self.evaluate(model, data.held_out)
        if (untrained := model.config.code.module) is None:
            network = data.spec.network_config(precision="float32")
            untrained = self.build(data.spec, network, model.mesh, model.config.train.seed)
        before = self.evaluate(model._replace(module=untrained), data.held_out)
        guess = "uses the model as it was before this training"
        return EvalResults({**scores, "baseline": before}, {"baseline": guess})

    def save(
        self, spec: ModelSpec, module: nnx.Module, path: Path, details: Mapping, dtype: str
    ) -> None:
        hub.save(spec, module, path, details, sentence_settings=self.sentence, dtype=dtype)

    def predict(self, model: LoadedModel, examples: Sequence[Texts]) -> list[Prediction]:
        if len(examples[0]) != 2:
            raise NlmError(
                f"{model.spec.name} tells how alike two texts are.\n"
                "Give the second with --pair, or use nlm embed for a text's vector."
            )
        pairs = self._encode_for(model, [Example(texts, None, "", 0) for texts in examples])
        return [{"similarity": value} for value in pairs.cosines(model).tolist()]

    def evaluate_file(self, model: LoadedModel, source: Source) -> dict[str, Any]:
        dataset = announced(self.read(source, model.config.data, model.spec.columns))
        pairs = self._encode_for(model, dataset.examples)
        return self.evaluate(model, pairs) | {"rows": dataset.rows}

    def _encode_for(self, model: LoadedModel, examples: Sequence[Example]) -> Pairs:
        """Encode examples with the settings of a call, and warn of texts that were cut."""
        self.check_settings(model.config)
        pairs = self.encode(examples, model.spec, sentence_settings(model.spec, model.config))
        cut = pairs.encoded.truncated.sum()
        console.warn_of(cut, f"text(s) were cut to {pairs.settings.max_length} tokens.")
        return pairs

    def format_prediction(self, texts: Texts, prediction: Prediction) -> str:
        return f"{prediction['similarity']:6.3f}  {excerpts(texts)}"


def contrastive_loss(
    vectors: Float[Array, "pairs texts width"],
    texts: Int[Array, "pairs texts"],
    weights: Float[Array, " pairs"] | float = 1.0,
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Return the weighted sum of -log softmax_j(20 cos(query_i, passage_j))_i, and its weight.

    Each pair has a query, its passage and any hard negatives, and j runs over all but the queries.
    `texts` numbers the distinct texts, with EMPTY where a slot holds none.
    """
    pairs = texts[:, :2]
    present = texts[:, 0] != EMPTY
    # A pair that shares a text with this one is a match too, and so is no negative.
    is_related = (pairs[:, None, :, None] == pairs[None, :, None, :]).any((-1, -2))
    hard = texts[:, 2:].T.ravel()
    is_a_match = is_related.astype(jnp.float32) @ (pairs[:, 1, None] == hard) > 0
    is_rival = [jnp.eye(len(texts), dtype=bool) | (present & ~is_related)]
    is_rival.append((hard != EMPTY) & ~is_a_match & (hard != texts[:, :1]))
    passages = vectors[:, 1:].swapaxes(0, 1).reshape(-1, vectors.shape[-1])
    logits = SCALE * ops.cosine_scores(vectors[:, 0], passages)
    losses = ops.cross_entropy(
        jnp.where(jnp.hstack(is_rival), logits, ABSENT), jnp.arange(len(texts))
    )
    counted = present.astype(jnp.float32) * weights
    return (losses * counted).sum(), counted.sum()


def _pooled(
    module: Any,
    inputs: dict[str, Array],
    starts: Int[Array, "rows slots"],
    pooling: str,
    key: PRNGKeyArray | None,
) -> Float[Array, "rows slots width"]:
    return pool(module(**inputs, key=key), inputs["segments"], starts, pooling)


def _pooled_in_parts(
    module: Any,
    inputs: dict[str, Array],
    starts: Int[Array, "rows slots"],
    pooling: str,
    key: PRNGKeyArray | None,
    parts: int,
) -> Float[Array, "rows slots width"]:
    """Keep only the vectors, and run each part again for its gradient (Gao et al. 2021)."""

    @jax.checkpoint
    def run(part: Any) -> tuple[Array, list[Array]]:
        (its_inputs, its_starts), its_key = part
        copy = nnx.clone(module)
        vectors = _pooled(copy, its_inputs, its_starts, pooling, its_key)
        return vectors, jax.tree.leaves(nnx.state(copy, AuxiliaryLoss))

    # Rows are dealt out in turn, so each part has rows on every device.
    rows = inputs, starts
    dealt = jax.tree.map(lambda a: a.reshape(-1, parts, a.shape[1]).swapaxes(0, 1), rows)
    vectors, sown = jax.lax.map(run, (dealt, None if key is None else split_key(key, parts)))
    for losses in sown:
        module.sow(AuxiliaryLoss, "of_parts", losses.mean(0))
    return vectors.swapaxes(0, 1).reshape(-1, *vectors.shape[2:])


def _retrieval_scores(
    vectors: Float[np.ndarray, "texts width"], texts: Int[np.ndarray, "pairs texts"]
) -> Metrics:
    """Rank each query's passage among all the passages and hard negatives."""
    firsts, seconds = texts.T[:2]
    candidates = np.setdiff1d(texts[:, 1:], [EMPTY])
    of_candidates = vectors[candidates]
    found = []
    for first, second in texts[:, :2]:
        is_rival = ~np.isin(candidates, [first, *seconds[firsts == first]])
        rivals = (of_candidates @ vectors[first])[is_rival] - vectors[second] @ vectors[first]
        # A tie counts against the model, or one that gave every text one vector would win.
        found.append((1 + (rivals >= -1e-6).sum(), np.log1p(np.exp(SCALE * rivals).sum())))
    ranks, losses = np.array(found).T
    scores = {"mrr": 1 / ranks, "accuracy": ranks == 1, "loss": losses}
    return {name: float(values.mean()) for name, values in scores.items()}


def _training_pairs(options: DataConfig) -> Dataset:
    """Read the training file, in which every pair is taken for a match."""
    source = only(options.train or "")
    tables = _tables(source, options)
    if grades := _grades(tables[0], options):
        problem = (
            f"{source} seems to grade its pairs in {grades!r}, but each is learned as a match."
        )
        if len(options.text) != 2:
            raise NlmError(
                f"{problem}\nKeep only rows that match, and name their two columns with "
                "--text. To learn the grades themselves, use regress or classify."
            )
        console.warn(f"{problem} Leave out any row whose texts do not belong together.")
        options = replace(options, label=None)
    return read_matches(source, tables, options, None)


def _divided(
    pairs: list[Example], share: float, resume: ResumeState
) -> tuple[list[Example], list[Example]]:
    """Hold out a share of the queries with their pairs, unless too few can be ranked."""
    share = min(share, MOST_HELD_OUT / len(pairs))
    if share * len(pairs) < 2:
        return pairs, []
    queries = [pair.texts[0] for pair in pairs]
    groups = grouped(queries, queries if resume.joins_near_copies else None)
    chosen = stratified_split(groups, [None] * len(pairs), share)
    if not _can_be_ranked(held_out := list(compress(pairs, chosen))):
        return pairs, []
    return list(compress(pairs, ~chosen)), held_out


def _can_be_ranked(pairs: Sequence[Example]) -> bool:
    return all(len({pair.texts[side] for pair in pairs}) > 1 for side in (0, 1))


def _tables(source: Source, options: DataConfig) -> list[Table]:
    opened = open_tables(only(source), options, labelled=False, headings=HEADINGS)
    return [table.whole() for table in opened]


def _grades(table: Table, options: DataConfig) -> str | None:
    """Name the column that says how well each pair matches, unless it says that all do."""
    if len(table.columns) < 3:
        return None
    if options.label:
        return options.label if len(options.text) != 1 else None
    groups = [group - {"target"} for group in (*names.CLASS[:2], *names.SCORE)]
    found = find_column(table, [*groups, {"isduplicate", "quality"}], "--label")
    for index, name in enumerate(table.columns):
        values = [value.strip().lower() for value in table.values(index)]
        distinct = set(values) - {""}
        is_graded = index == found or (distinct <= GRADES and len(distinct) < len(values))
        if is_graded and (len(distinct) > 1 or distinct & NO):
            return name
    return None


def _without_negatives(dataset: Dataset, fingerprint: str) -> Dataset:
    """Return the pairs as an older run read them: bare, and in the file's order of columns."""
    for step in (1, -1):
        pairs = [pair._replace(texts=pair.texts[:2][::step]) for pair in dataset.examples]
        if (bare := replace(dataset, examples=pairs)).fingerprint() == fingerprint:
            return bare
    return dataset


TASK = Embed()
