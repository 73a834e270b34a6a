"""An answer as a span of the context: one softmax for its first token, and one for its last."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
import scipy.special
from jax.sharding import Mesh
from jaxtyping import Float, Int, PRNGKeyArray

from nlm_jax import ops
from nlm_jax.config.run import DataConfig, RunConfig, Source
from nlm_jax.data.batching.packing import EMPTY, Placement, fill
from nlm_jax.data.formats.text import verbatim
from nlm_jax.data.layouts import questions
from nlm_jax.data.layouts.columns import as_trained
from nlm_jax.data.layouts.examples import Dataset, Example
from nlm_jax.data.layouts.inputs import InputLayout, Texts, TextsOf
from nlm_jax.data.reading import Columns, Reading, Table
from nlm_jax.errors import NlmError, excerpts
from nlm_jax.evaluation.intervals import Scorer
from nlm_jax.evaluation.metrics import Mistake, most_confident
from nlm_jax.hub import ModelSpec
from nlm_jax.tasks import heads
from nlm_jax.tasks.head_rows import WindowRows
from nlm_jax.tasks.heads import ABSENT, HeadTask, Sums
from nlm_jax.tasks.task import LoadedModel, Metrics, Prediction
from nlm_jax.training.interface import Batch

Logits = Float[np.ndarray, "tokens 2"]


class QuestionLayout(InputLayout):
    headings: ClassVar = questions.HEADINGS
    needs_columns: ClassVar = True

    def texts_of(
        self, reading: Reading, table: Table, config: DataConfig, usual: Columns
    ) -> TextsOf:
        texts_of = partial(super().texts_of, reading, table, usual=Columns())
        return as_trained(texts_of, config, Columns(usual.text))

    def text_columns(self, table: Table, config: DataConfig, usual: Columns) -> tuple[str, ...]:
        return tuple(table.columns[index] for index in questions.question_columns(table, config))

    def text(self, cell: str) -> str:
        """Keep the text as it was written, since offsets count in it."""
        return verbatim(cell)


@dataclass(eq=False)
class QuestionRows(WindowRows):
    """Each question with each window of its context."""

    longest: int  # the most tokens in an answer

    @cached_property
    def answers(self) -> Int[np.ndarray, "examples 2"]:
        """The first and last token, in the context, of each question's first answer."""
        found = np.zeros((len(self.examples), 2), int)
        for example, tokens, ends in zip(self.examples, self.windowed.located, found, strict=True):
            (text, start), (starts, stops) = example.label[0], tokens.spans.T
            inside = np.flatnonzero(
                (stops > start) & (starts < start + len(text)) & (stops > starts)
            )
            ends[:] = inside[[0, -1]] if inside.size else EMPTY
        return found

    @cached_property
    def targets(self) -> Int[np.ndarray, "windows 2"]:
        """The answer's ends in each window. One that lacks either points at its first token."""
        return np.array(
            [
                ends - window.covered.start + window.at - window.start
                if all(end in window.covered for end in ends.tolist())
                else (0, 0)
                for ends, windows in zip(self.answers, self.windowed.windows, strict=True)
                for window in windows
            ],
            np.int32,
        )

    def fill(self, placement: Placement, length: int) -> Batch:
        inputs = fill(self.encoded, placement, length)
        used = placement != EMPTY
        targets = (inputs.pop("starts")[..., None] + self.targets[placement]) * used[..., None]
        return {"inputs": inputs, "targets": targets, "weights": used.astype(np.float32)}

    def outputs(self, module: Any, mesh: Mesh) -> Logits:
        return super().outputs(module, mesh).astype(np.float64)


class Answer(HeadTask):
    name: ClassVar = "answer"
    settings: ClassVar = heads.SETTINGS
    inference_settings: ClassVar = ("decode.max_answer_tokens",)
    exported_output: ClassVar = None
    input_layout: ClassVar = QuestionLayout()
    metric_names: ClassVar = ("f1", "exact_match", "loss")
    guess: ClassVar = "ignores the question, and answers with the context's first three words"
    output_count: ClassVar = 2
    probe_tokens: ClassVar = 0
    fewest_texts: ClassVar = 2
    kept_together: ClassVar = slice(1, None)
    usual_length: ClassVar = 384
    what_is_cut: ClassVar = "question"

    def read(self, source: Source, options: DataConfig, usual: Columns | None = None) -> Dataset:
        return heads.read_as_trained(questions.read_questions, source, options, usual)

    def summary_row(self, example: Example) -> dict[str, Any]:
        return heads.texts_by_name(example) | {"label": example.label[0].text}

    def encode(
        self, examples: Sequence[Example], spec: ModelSpec, max_length: int, config: RunConfig
    ) -> QuestionRows:
        windowed = spec.windows([example.texts for example in examples], max_length)
        return QuestionRows(examples, windowed, config.decode.max_answer_tokens)

    def encode_adapting(
        self, examples: Sequence[Example], spec: ModelSpec, max_length: int, config: RunConfig
    ) -> tuple[QuestionRows, ModelSpec]:
        """Leave the tokenizer as it is, since a symbol's name would blur the offsets of a span."""
        return self.encode(examples, spec, max_length, config), spec

    def describe(self, rows: QuestionRows) -> str:
        tokens = np.diff(rows.answers)[:, 0] + 1
        long = (tokens > rows.longest).sum()
        too_long = f", and {long:,} over decode.max_answer_tokens, {rows.longest}" if long else ""
        return f"answers of {tokens.mean():.1f} tokens on average{too_long}"

    def loss(self, module: Any, batch: Batch, key: PRNGKeyArray | None) -> Sums:
        outputs = module(**batch["inputs"], key=key)
        slots = jnp.arange(batch["targets"].shape[1]) + 1
        in_slot = batch["inputs"]["segments"][:, None, None] == slots[:, None, None]
        logits = jnp.where(in_slot, outputs.mT[:, None], ABSENT)  # (rows, slots, 2, length)
        return heads.weighted(ops.cross_entropy(logits, batch["targets"]).mean(-1), batch)

    def metrics(self, outputs: Logits, rows: QuestionRows) -> Metrics:
        targets = rows.encoded.offsets[:, None] + rows.targets
        loss = -np.take_along_axis(_log_probabilities(outputs, rows), targets, 0).mean()
        return self.scorer(outputs, rows)(np.arange(len(rows.examples))) | {"loss": float(loss)}

    def scorer(self, outputs: Logits, rows: QuestionRows) -> Scorer:
        return _scorer_of([found["answer"] for found in self.predictions(outputs, rows)], rows)

    def baseline(self, rows: QuestionRows, train: QuestionRows) -> Metrics:
        guesses = [" ".join(e.texts[1].split(maxsplit=3)[:3]) for e in rows.examples]
        return _scorer_of(guesses, rows)(np.arange(len(guesses)))

    def mistakes(self, outputs: Logits, rows: QuestionRows) -> dict[str, Any]:
        """List only the answers that share no word with a true one."""
        return most_confident(
            Mistake(example, example.label[0].text, guess["answer"], guess["score"])
            for example, guess in zip(rows.examples, self.predictions(outputs, rows), strict=True)
            if not any(answer_scores(guess["answer"], [true.text for true in example.label]))
        )

    def check_texts(self, model: LoadedModel, fewest: int) -> None:
        if fewest < self.fewest_texts:
            raise NlmError(
                f"{model.spec.name} finds the answer in a context.\nGive that with --pair."
            )

    def predictions(self, outputs: Logits, rows: QuestionRows) -> list[Prediction]:
        logs = _log_probabilities(outputs, rows)
        return [_best_span(rows, number, outputs, logs) for number in range(len(rows.examples))]

    def format_prediction(self, texts: Texts, prediction: Prediction) -> str:
        return f"{prediction['answer']!r}  {prediction['score']:.1%}  {excerpts(texts)}"


def _log_probabilities(outputs: Logits, rows: QuestionRows) -> Logits:
    windows = np.split(outputs, rows.encoded.offsets[1:])
    return np.concatenate([scipy.special.log_softmax(logits, axis=0) for logits in windows])


def _best_span(rows: QuestionRows, number: int, logits: Logits, logs: Logits) -> Prediction:
    """Find the largest sum of a start's and an end's logit, in any window of an example."""
    best, start, end, score = -np.inf, 0, 0, 0.0
    for window in rows.windowed.windows[number]:
        spans = rows.windowed.located[number].spans[window.covered.start : window.covered.stop]
        if not (real := spans[:, 1] > spans[:, 0]).any():
            continue
        starts, ends = np.where(real[:, None], logits[window.flat], -np.inf).T
        longest = min(rows.longest, len(ends))
        padded = np.pad(ends, (0, longest - 1), constant_values=-np.inf)
        sums = starts[:, None] + np.lib.stride_tricks.sliding_window_view(padded, longest)
        first, more = np.unravel_index(sums.argmax(), sums.shape)
        if sums[first, more] > best:
            best = sums[first, more]
            start, end = int(spans[first, 0]), int(spans[first + more, 1])
            score = float(np.exp(logs[window.at + first, 0] + logs[window.at + first + more, 1]))
    answer = rows.examples[number].texts[1][start:end]
    return {"answer": answer, "start": start, "end": end, "score": score}


def _scorer_of(answers: Sequence[str], rows: QuestionRows) -> Scorer:
    accepted = ([true.text for true in example.label] for example in rows.examples)
    f1, exact = np.array(list(map(answer_scores, answers, accepted))).T
    return lambda some: {"f1": float(f1[some].mean()), "exact_match": float(exact[some].mean())}


def answer_scores(answer: str, accepted: Sequence[str]) -> tuple[float, float]:
    """Return SQuAD's F1 and exact match, each against the nearest accepted answer."""
    ours, theirs = _plain_words(answer), list(map(_plain_words, accepted))

    def f1(true: list[str]) -> float:
        return 2 * (Counter(ours) & Counter(true)).total() / max(len(ours) + len(true), 1)

    return max(map(f1, theirs)), float(ours in theirs)


def _plain_words(text: str) -> list[str]:
    """Drop letter case, ASCII punctuation and English articles (Rajpurkar et al. 2016)."""
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(?:a|an|the)\b", " ", bare).split()


TASK = Answer()
