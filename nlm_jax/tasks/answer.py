"""An answer as a span of the context: one softmax for its first token, and one for its last."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
import scipy.special
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from nlm_jax import ops
from nlm_jax.config.run import DataConfig, RunConfig, Source, TrainConfig
from nlm_jax.data.batching.packing import EMPTY, Placement, fill
from nlm_jax.data.formats.table import Table
from nlm_jax.data.formats.text import verbatim
from nlm_jax.data.layouts import questions
from nlm_jax.data.layouts.columns import Columns, as_trained
from nlm_jax.data.layouts.examples import Dataset, Example
from nlm_jax.data.layouts.inputs import InputLayout, Texts, TextsOf
from nlm_jax.data.reading import Reading
from nlm_jax.errors import NlmError, excerpts
from nlm_jax.evaluation.intervals import Scorer
from nlm_jax.evaluation.mistakes import (
    Mistake,
    most_confident,
)
from nlm_jax.hub import ModelSpec
from nlm_jax.inference.forward import token_outputs_for
from nlm_jax.models import TokenClassifier
from nlm_jax.tasks.base.predictor import Prediction
from nlm_jax.tasks.fine_tuning.split import Split
from nlm_jax.tasks.fine_tuning.task import (
    EncoderTask,
    read_as_trained,
)
from nlm_jax.tokenizers.windows import Windowed

Logits = Float[np.ndarray, "tokens 2"]
ELSEWHERE = -1e9  # the logit of a token of another example in the row


class QuestionRows(InputLayout):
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
        """Offsets count in the text as it was written."""
        return verbatim(cell)


@dataclass(frozen=True)
class Answer(EncoderTask):
    labels: tuple[str, ...] = ()

    name: ClassVar = "answer"
    guess: ClassVar = "ignores the question, and answers with the context's first three words"
    reads_in_windows: ClassVar = True
    usual_length: ClassVar = 384
    kept_together: ClassVar = slice(1, None)
    what_is_cut: ClassVar = "question"
    inference_settings: ClassVar = ("decode.max_answer_tokens",)
    input_layout: ClassVar = QuestionRows()

    def read(self, source: Source, config: DataConfig, usual: Columns | None = None) -> Dataset:
        return read_as_trained(questions.read_questions, source, config, usual)

    def summary_row(self, example: Example) -> dict[str, Any]:
        return super().summary_row(example) | {"label": example.label[0].text}

    @classmethod
    def from_examples(cls, source: str, train: Sequence[Example], config: TrainConfig) -> Self:
        return cls()

    @property
    def metric_names(self) -> tuple[str, ...]:
        return "f1", "exact_match", "loss"

    @property
    def outputs(self) -> int:
        return 2

    def split(
        self, examples: Sequence[Example], model: ModelSpec, max_length: int, config: RunConfig
    ) -> "Questions":
        windowed = model.windows([example.texts for example in examples], max_length)
        return Questions(examples, windowed, config.decode.max_answer_tokens)

    def any_texts(self) -> tuple[str, ...]:
        return "a", "b"

    def check_texts(self, folder: ModelSpec, count: int) -> None:
        if count < 2:
            raise NlmError(f"{folder.name} finds the answer in a context.\nGive that with --pair.")

    def format_prediction(self, texts: Texts, prediction: Prediction) -> str:
        return f"{prediction['answer']!r}  {prediction['score']:.1%}  {excerpts(texts)}"


class Questions(Split):
    def __init__(self, examples: Sequence[Example], windowed: Windowed, longest: int) -> None:
        self.examples, self._windowed, self._longest = examples, windowed, longest
        self.sizes, counts = (
            windowed.encoded.lengths,
            np.array(list(map(len, windowed.windows)), int),
        )
        self.truncated = windowed.encoded.truncated[counts.cumsum() - counts]

    @property
    def owners(self) -> Int[np.ndarray, " windows"]:
        return self._windowed.owners

    @cached_property
    def _answers(self) -> Int[np.ndarray, "examples 2"]:
        """The first and last token, in the context, of each question's first answer."""
        found = np.zeros((len(self.examples), 2), int)
        for example, tokens, ends in zip(self.examples, self._windowed.located, found, strict=True):
            (text, start), (starts, stops) = example.label[0], tokens.spans.T
            inside = np.flatnonzero(
                (stops > start) & (starts < start + len(text)) & (stops > starts)
            )
            ends[:] = inside[[0, -1]] if inside.size else EMPTY
        return found

    @cached_property
    def _targets(self) -> Int[np.ndarray, "windows 2"]:
        """Counted in each window. One that lacks some of the answer points at its first token."""
        return np.array(
            [
                ends - window.covered.start + window.at - window.start
                if all(end in window.covered for end in ends.tolist())
                else (0, 0)
                for ends, windows in zip(self._answers, self._windowed.windows, strict=True)
                for window in windows
            ],
            np.int32,
        )

    def describe(self) -> str:
        tokens = np.diff(self._answers)[:, 0] + 1
        long = (tokens > self._longest).sum()
        too_long = f", and {long:,} over decode.max_answer_tokens, {self._longest}" if long else ""
        return f"answers of {tokens.mean():.1f} tokens on average{too_long}"

    def fill(self, placement: Placement, length: int) -> dict[str, Any]:
        inputs, used = fill(self._windowed.encoded, placement, length), placement != EMPTY
        targets = (inputs.pop("starts")[..., None] + self._targets[placement]) * used[..., None]
        return {"inputs": inputs, "targets": targets, "weights": used.astype(np.float32)}

    def losses(
        self, outputs: Float[Array, "rows length 2"], batch: dict
    ) -> Float[Array, "rows slots"]:
        slots = jnp.arange(batch["targets"].shape[1]) + 1
        in_slot = batch["inputs"]["segments"][:, None, None] == slots[:, None, None]
        logits = jnp.where(in_slot, outputs.mT[:, None], ELSEWHERE)  # (rows, slots, 2, length)
        return ops.cross_entropy(logits, batch["targets"]).mean(-1)

    def outputs(self, model: TokenClassifier, mesh: Mesh) -> Logits:
        return token_outputs_for(model, self._windowed.encoded, mesh).astype(np.float64)

    def _log_probabilities(self, outputs: Logits) -> Logits:
        windows = np.split(outputs, self._windowed.encoded.offsets[1:])
        return np.concatenate([scipy.special.log_softmax(logits, axis=0) for logits in windows])

    def metrics(self, outputs: Logits) -> dict[str, float]:
        targets = self._windowed.encoded.offsets[:, None] + self._targets
        loss = -np.take_along_axis(self._log_probabilities(outputs), targets, 0).mean()
        return self.scorer(outputs)(np.arange(len(self.examples))) | {"loss": float(loss)}

    def scorer(self, outputs: Logits) -> Scorer:
        return self._scorer_of([found["answer"] for found in self.predictions(outputs)])

    def _scorer_of(self, answers: Sequence[str]) -> Scorer:
        accepted = ([true.text for true in example.label] for example in self.examples)
        f1, exact = np.array(list(map(answer_scores, answers, accepted))).T
        return lambda rows: {"f1": float(f1[rows].mean()), "exact_match": float(exact[rows].mean())}

    def predictions(self, outputs: Logits) -> list[dict[str, Any]]:
        logs = self._log_probabilities(outputs)
        return [self._best_span(number, outputs, logs) for number in range(len(self.examples))]

    def _best_span(self, number: int, logits: Logits, logs: Logits) -> dict[str, Any]:
        """The largest sum of a start's and an end's logit, in any window."""
        best, start, end, score = -np.inf, 0, 0, 0.0
        for window in self._windowed.windows[number]:
            spans = self._windowed.located[number].spans[window.covered.start : window.covered.stop]
            if not (real := spans[:, 1] > spans[:, 0]).any():
                continue
            starts, ends = np.where(real[:, None], logits[window.flat], -np.inf).T
            longest = min(self._longest, len(ends))
            padded = np.pad(ends, (0, longest - 1), constant_values=-np.inf)
            sums = starts[:, None] + np.lib.stride_tricks.sliding_window_view(padded, longest)
            first, more = np.unravel_index(sums.argmax(), sums.shape)
            if sums[first, more] > best:
                best, start, end = (
                    sums[first, more],
                    int(spans[first, 0]),
                    int(spans[first + more, 1]),
                )
                score = float(
                    np.exp(logs[window.at + first, 0] + logs[window.at + first + more, 1])
                )
        answer = self.examples[number].texts[1][start:end]
        return {"answer": answer, "start": start, "end": end, "score": score}

    def mistakes(self, outputs: Logits) -> dict[str, Any]:
        """Only answers that share no word with a true one."""
        return most_confident(
            Mistake(example, example.label[0].text, guess["answer"], guess["score"])
            for example, guess in zip(self.examples, self.predictions(outputs), strict=True)
            if not any(answer_scores(guess["answer"], [true.text for true in example.label]))
        )

    def baseline(self, train: Self) -> dict[str, float]:
        guesses = [" ".join(e.texts[1].split(maxsplit=3)[:3]) for e in self.examples]
        return self._scorer_of(guesses)(np.arange(len(guesses)))


def answer_scores(answer: str, accepted: Sequence[str]) -> tuple[float, float]:
    """SQuAD's F1 of shared words, and its exact match, each against the nearest accepted answer."""
    ours, theirs = _plain_words(answer), list(map(_plain_words, accepted))

    def f1(true: list[str]) -> float:
        return 2 * (Counter(ours) & Counter(true)).total() / max(len(ours) + len(true), 1)

    return max(map(f1, theirs)), float(ours in theirs)


def _plain_words(text: str) -> list[str]:
    """Without letter case, ASCII punctuation or English articles (Rajpurkar et al. 2016)."""
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(?:a|an|the)\b", " ", bare).split()


TASK = Answer()
