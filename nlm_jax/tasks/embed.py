"""Contrastive training of text embeddings on pairs, with in-batch negatives.

Each first text must pick out its own second text from those of the whole batch (Henderson et al.
2017). The model is saved as a sentence-transformers folder.
"""

import dataclasses
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nlm_jax import console, hub, ops
from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.config.run import DataConfig, RunConfig, Source
from nlm_jax.data.batching.packing import EMPTY, Placement, fill
from nlm_jax.data.formats import names
from nlm_jax.data.formats.locations import only
from nlm_jax.data.formats.sources import open_tables
from nlm_jax.data.formats.table import Table
from nlm_jax.data.layouts.columns import Columns, find_column
from nlm_jax.data.layouts.examples import Dataset, Example, dataset_of
from nlm_jax.data.layouts.inputs import Texts
from nlm_jax.data.layouts.matches import HEADINGS, read_matches
from nlm_jax.data.near_copies import grouped
from nlm_jax.data.split import stratified_split
from nlm_jax.errors import NlmError, excerpts
from nlm_jax.evaluation import metrics
from nlm_jax.hub import ModelSpec
from nlm_jax.hub.sentence_dense import through
from nlm_jax.hub.sentence_settings import SentenceSettings
from nlm_jax.inference import embedding as embedder
from nlm_jax.inference.vectors import normalized, vectors_for
from nlm_jax.kernels.random_bits import split_key
from nlm_jax.models import Encoder
from nlm_jax.ops.linear import matmul
from nlm_jax.parameters import AuxiliaryLoss
from nlm_jax.tasks.base.job import (
    NOTHING_HELD_OUT,
    Defaults,
    EvalResults,
    PackedJob,
    announced,
    fine_tuning_rate,
    for_the_layout,
)
from nlm_jax.tasks.base.predictor import Examples, Prediction, Predictor
from nlm_jax.tasks.base.start import Begun, open_start
from nlm_jax.tasks.base.task import COMMON_SETTINGS, Summary, Task
from nlm_jax.training.config import TrainerConfig

SCALE = 20.0  # Cosines are multiplied by this before the softmax, so its temperature is 0.05.
ABSENT = -1e9  # the logit of a text that is no candidate
MOST_HELD_OUT = 2000  # pairs, since each is compared with all the others
NO = {"0", "0.0", "-1", "no", "n", "false"}
GRADES = NO | {"yes", "y", "true", *"12345", "1.0"}


def contrastive_loss(
    vectors: Float[Array, "pairs texts width"], texts: Int[Array, "pairs texts"]
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The sum over i of -log softmax_j(20 cos(query_i, passage_j))_i, and the number of pairs.

    Each pair has a query, its passage and any hard negatives, and j runs over all but the queries.
    `texts` numbers the distinct texts, with EMPTY where a slot holds none.
    """
    pairs, present = texts[:, :2], texts[:, 0] != EMPTY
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
    return (losses * present).sum(), present.sum(dtype=jnp.float32)


def pooled(
    model: Encoder, inputs: dict[str, Array], pooling: str, key: PRNGKeyArray | None
) -> Float[Array, "rows slots width"]:
    """One vector for each text of some packed rows."""
    segments, starts = inputs["segments"], inputs["starts"]
    x = model(inputs["ids"], segments, inputs["types"], key=key)
    in_slot = segments[:, None, :] == 1 + jnp.arange(starts.shape[1])[:, None]
    lengths = jnp.maximum(in_slot.sum(-1), 1)
    if pooling == "mean":
        return matmul(in_slot / lengths[..., None], x, "float32")
    if pooling == "max":
        return jnp.where(in_slot[..., None], x[:, None], ABSENT).max(2)
    at = starts if pooling == "first" else starts + lengths - 1
    return jnp.take_along_axis(x, at[..., None], axis=1)


class Pairs:
    """Examples in tokens. Each distinct text is encoded once."""

    def __init__(
        self, examples: Sequence[Example], model: ModelSpec, settings: SentenceSettings
    ) -> None:
        numbers: dict[str, int] = {}
        prompts = settings.pair_prompts or (settings.prompt, settings.prompt)
        self.examples, self.settings = examples, settings
        most = max((len(example.texts) for example in examples), default=2)
        self.texts = np.full((len(examples), most), EMPTY, np.int32)
        for row, example in zip(self.texts, examples, strict=True):
            for at, text in enumerate(example.texts):
                row[at] = numbers.setdefault(prompts[at > 0] + text, len(numbers))
        self.encoded = embedder.encode(model, list(numbers), settings._replace(prompt=""))
        self.is_graded = bool(examples) and examples[0].label is not None

    def fill(self, placement: Placement, length: int) -> dict[str, Any]:
        texts = np.where(placement[..., None] == EMPTY, EMPTY, self.texts[placement])
        return {"inputs": fill(self.encoded, texts.reshape(len(texts), -1), length), "texts": texts}

    def _vectors(self, model: Encoder, mesh: Mesh) -> Float[np.ndarray, "texts width"]:
        pooling, dense = self.settings.pooling, self.settings.dense
        vectors = vectors_for(model, self.encoded, model.config.layers, pooling, mesh, dense)
        return normalized(np.array(vectors)[:, : self.settings.dimensions])

    def cosines(self, model: Encoder, mesh: Mesh) -> Float[np.ndarray, " pairs"]:
        return self._vectors(model, mesh)[self.texts[:, :2]].prod(1).sum(-1)

    def metrics(self, model: Encoder, mesh: Mesh) -> dict[str, float]:
        """How well cosines follow the pairs' scores or, without scores, find each one's match."""
        if self.is_graded:
            both = self.cosines(model, mesh), np.array([e.label for e in self.examples])
            return {"spearman": metrics.spearman(*both), "pearson": metrics.pearson(*both)}
        vectors, (firsts, seconds) = self._vectors(model, mesh), self.texts.T[:2]
        candidates = np.setdiff1d(self.texts[:, 1:], [EMPTY])
        of_candidates, found = vectors[candidates], []
        for first, second in self.texts[:, :2]:
            is_rival = ~np.isin(candidates, [first, *seconds[firsts == first]])
            rivals = (of_candidates @ vectors[first])[is_rival] - vectors[second] @ vectors[first]
            # A tie counts against the model, or one that gave every text one vector would win.
            found.append((1 + (rivals >= -1e-6).sum(), np.log1p(np.exp(SCALE * rivals).sum())))
        ranks, losses = np.array(found).T
        scores = {"mrr": 1 / ranks, "accuracy": ranks == 1, "loss": losses}
        return {name: float(values.mean()) for name, values in scores.items()}


class ContrastiveJob(PackedJob):
    def __init__(self, task: "Embed", config: RunConfig, begun: Begun) -> None:
        self.task, data = task, config.data
        dataset, self.rereads_weights = announced(task.read_matches(data)), True
        if begun.stored and begun.format < 3:
            dataset = _as_format_2_read(dataset, begun.stored["fingerprints"]["data.train"])
        train, held_out, self.columns = dataset.examples, list[Example](), dataset.columns
        self.fingerprints = {"data.train": dataset.fingerprint(), "data.eval": None}
        if data.eval is not None:
            other = announced(task.read(data.eval, data, dataset.columns))
            held_out, self.fingerprints["data.eval"] = other.examples, other.fingerprint()
        elif (share := min(data.held_out_share, MOST_HELD_OUT / len(train))) * len(train) >= 2:
            queries = [example.texts[0] for example in train]
            groups = grouped(queries, queries if begun.format > 2 else None)
            chosen = stratified_split(groups, [None] * len(train), share)
            if _can_be_ranked(some := list(compress(train, chosen))):
                train, held_out = list(compress(train, ~chosen)), some
        if not _can_be_ranked(train):
            raise NlmError(
                f"{dataset.source}: one column has only one text, so no pair has a negative.\n"
                "Give pairs of different texts, or choose their columns with --text."
            )
        every_text = (text for example in train for text in example.texts)
        self.start = start = open_start(task, config, every_text, "both", begun)
        self.fingerprints["model.name"] = start.fingerprint()
        self.settings = embedder.sentence_settings(start, config)._replace(normalize=True)
        self.max_length = self.settings.max_length or 0
        self.train, self.held_out = (Pairs(e, start, self.settings) for e in (train, held_out))
        texts = self.train.texts
        self.sizes = np.where(texts == EMPTY, 0, self.train.encoded.lengths[texts]).sum(1)
        is_graded = self.held_out.is_graded
        self.metric_names = ("spearman", "pearson") if is_graded else ("mrr", "accuracy", "loss")

    def describe(self) -> list[str]:
        cut, held_out = self.train.encoded.truncated, len(self.held_out.examples)
        return [
            f"Training on {len(self.sizes):,} pairs, with {self.settings.pooling} pooling",
            f"  {cut.mean():.1%} of texts truncated ({cut.sum():,}) at {self.max_length} tokens",
            f"Evaluation on {held_out:,} pairs" if held_out else NOTHING_HELD_OUT,
        ]

    def advice(self, config: RunConfig) -> Defaults:
        settings = {
            "train.batch_size": min(64, len(self.sizes)),
            "train.keep_best": bool(config.train.metric or config.train.patience),
            "optim.lr": fine_tuning_rate(self.start.config.network.width),
            "optim.beta2": 0.999,
        }
        return Defaults(settings, fewest_steps=100, epochs=(1, 5 if self.start.is_trained else 50))

    def schedule(self) -> TrainerConfig:
        """Micro-batches of the trainer's would hide negatives, so `loss` makes its own."""
        return dataclasses.replace(super().schedule(), accumulate=1)

    def initial_model(self) -> Any:
        return hub.build_encoder(self.start, self.network, self.mesh, self.config.train.seed)

    def fill(self, placement: Placement, length: int) -> dict[str, Any]:
        return self.train.fill(placement, length)

    def loss(self, model: Encoder, batch: dict, key: PRNGKeyArray | None) -> tuple[Array, Array]:
        inputs, texts, parts = batch["inputs"], batch["texts"], self.config.train.accumulate or 1
        model = for_the_layout(model, batch)
        if parts == 1:
            vectors = pooled(model, inputs, self.settings.pooling, key)
        else:
            vectors = self._pooled_in_parts(model, inputs, parts, key)
        vectors = through(self.settings.dense, vectors)  # which stay as they are
        vectors, texts = (
            vectors[..., : self.settings.dimensions],
            texts.reshape(-1, texts.shape[-1]),
        )
        return contrastive_loss(vectors.reshape(*texts.shape, -1), texts)

    def _pooled_in_parts(
        self, model: Encoder, inputs: dict[str, Array], parts: int, key: PRNGKeyArray | None
    ) -> Float[Array, "rows slots width"]:
        """Only vectors are kept, and each part runs again for its gradient (Gao et al. 2021)."""

        @jax.checkpoint
        def run(part: Any) -> tuple[Array, list[Array]]:
            copy = nnx.clone(model)
            vectors = pooled(copy, part[0], self.settings.pooling, part[1])
            return vectors, jax.tree.leaves(nnx.state(copy, AuxiliaryLoss))

        # Rows are dealt out in turn, so each part has rows on every device.
        dealt = jax.tree.map(lambda a: a.reshape(-1, parts, a.shape[1]).swapaxes(0, 1), inputs)
        vectors, sown = jax.lax.map(run, (dealt, None if key is None else split_key(key, parts)))
        for losses in sown:
            model.sow(AuxiliaryLoss, "of_parts", losses.mean(0))
        return vectors.swapaxes(0, 1).reshape(-1, *vectors.shape[2:])

    def evaluate(self, model: Any) -> dict[str, float]:
        return self.held_out.metrics(model, self.mesh) if self.held_out.examples else {}

    def selection_score(self, scores: dict[str, float]) -> list[float]:
        return [metrics.selection_score(str(self.config.train.metric), scores)]

    def save(self, path: Path, model: Encoder) -> None:
        details = {"task": self.task.name, "text": self.columns.text, "max_length": self.max_length}
        self.export(path, model, details, sentence_settings=self.settings)

    def score(self, saved: Encoder, examples: int) -> EvalResults:
        if not (results := self.evaluate(saved)):
            return EvalResults({}, {})
        network = self.start.network_config(precision="float32")
        before = self.evaluate(
            hub.build_encoder(self.start, network, self.mesh, self.config.train.seed)
        )
        guess = "uses the model as it was before this training"
        return EvalResults({**results, "baseline": before}, {"baseline": guess})


class SimilarityPredictor(Predictor):
    def _pairs(self, examples: Sequence[Example], config: RunConfig) -> Pairs:
        TASK.check_settings(config)
        settings = embedder.sentence_settings(self._folder, config)
        pairs = Pairs(examples, self._folder, settings)
        cut = pairs.encoded.truncated.sum()
        console.warn_of(cut, f"text(s) were cut to {settings.max_length} tokens.")
        return pairs

    def predict(self, examples: Examples, config: RunConfig) -> list[Prediction]:
        if not examples:
            return []
        if len(examples[0]) != 2:
            raise NlmError(
                f"{self._folder.name} tells how alike two texts are.\n"
                "Give the second with --pair, or use nlm embed for a text's vector."
            )
        pairs = self._pairs([Example(texts, None, "", 0) for texts in examples], config)
        return [{"similarity": value} for value in pairs.cosines(self.module, self._mesh).tolist()]

    def evaluate(self, source: Source, config: RunConfig) -> dict[str, Any]:
        dataset = announced(TASK.read(source, config.data, self._folder.columns))
        scores = self._pairs(dataset.examples, config).metrics(self.module, self._mesh)
        return scores | {"rows": dataset.rows}


class Embed(Task):
    name: ClassVar = "embed"
    purpose: ClassVar = "embed texts"
    network: ClassVar = TransformerConfig
    settings: ClassVar = (*COMMON_SETTINGS, "data.label", "data.prefix")
    inference_settings: ClassVar = ("embed.pooling",)

    def read(self, source: Source, config: DataConfig, usual: Columns | None = None) -> Dataset:
        """Pairs that match or, where a column grades them, pairs with their scores."""
        tables = _tables(source, config)
        if not (grades := _grades(tables[0], config)):
            dataset = read_matches(only(source), tables, config, usual)
            if not _can_be_ranked(dataset.examples):
                raise NlmError(
                    f"{dataset.source}: one column has only one text, so nothing can be ranked.\n"
                    "Give pairs of different texts."
                )
            return dataset
        config = dataclasses.replace(config, label=grades)
        dataset = dataset_of(only(source), tables, config, "score", usual and Columns(usual.text))
        if len(dataset.columns.text) != 2:
            raise NlmError(f"{dataset.source} gives one text in each row.\nGive --text twice.")
        return dataset

    def read_matches(self, config: DataConfig) -> Dataset:
        source = only(config.train or "")
        tables = _tables(source, config)
        if grades := _grades(tables[0], config):
            problem = (
                f"{source} seems to grade its pairs in {grades!r}, but each is learned as a match."
            )
            if len(config.text) != 2:
                raise NlmError(
                    f"{problem}\nKeep only rows that match, and name their two columns with "
                    "--text. To learn the grades themselves, use regress or classify."
                )
            console.warn(f"{problem} Leave out any row whose texts do not belong together.")
            config = dataclasses.replace(config, label=None)
        return read_matches(source, tables, config, None)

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

    def job(self, config: RunConfig, begun: Begun) -> ContrastiveJob:
        return ContrastiveJob(self, config, begun)

    def predictor(self, folder: ModelSpec, precision: str, mesh: Mesh) -> SimilarityPredictor:
        return SimilarityPredictor(folder, precision, mesh)

    def format_prediction(self, texts: Texts, prediction: Prediction) -> str:
        return f"{prediction['similarity']:6.3f}  {excerpts(texts)}"


def _can_be_ranked(pairs: Sequence[Example]) -> bool:
    return all(len({pair.texts[side] for pair in pairs}) > 1 for side in (0, 1))


def _tables(source: Source, config: DataConfig) -> list[Table]:
    opened = open_tables(only(source), config, labelled=False, headings=HEADINGS)
    return [table.whole() for table in opened]


def _grades(table: Table, config: DataConfig) -> str | None:
    """The name of a column that says how well each pair matches, unless it says that all do."""
    if len(table.columns) < 3:
        return None
    if config.label:
        return config.label if len(config.text) != 1 else None
    groups = [group - {"target"} for group in (*names.CLASS[:2], *names.SCORE)]
    found = find_column(table, [*groups, {"isduplicate", "quality"}], "--label")
    for index, name in enumerate(table.columns):
        values = [value.strip().lower() for value in table.values(index)]
        distinct = set(values) - {""}
        is_graded = index == found or (distinct <= GRADES and len(distinct) < len(values))
        if is_graded and (len(distinct) > 1 or distinct & NO):
            return name
    return None


def _as_format_2_read(dataset: Dataset, fingerprint: str) -> Dataset:
    """That format had no hard negatives, and kept a file's order of columns."""
    readings = (
        dataclasses.replace(
            dataset, examples=[e._replace(texts=e.texts[:2][::step]) for e in dataset.examples]
        )
        for step in (1, -1)
    )
    return next((one for one in readings if one.fingerprint() == fingerprint), dataset)


TASK = Embed()
