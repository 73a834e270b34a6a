"""Zero-shot classification: choosing among labels that the model was never trained on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np

from nlm_jax import console
from nlm_jax.config.run import DecodeConfig, RunConfig
from nlm_jax.data.layouts.descriptions import in_words, read_descriptions
from nlm_jax.data.layouts.examples import Dataset, Example
from nlm_jax.data.layouts.inputs import Texts
from nlm_jax.data.reading import Columns
from nlm_jax.errors import NlmError, listing
from nlm_jax.evaluation.calibration import Decisions
from nlm_jax.hub import ModelSpec
from nlm_jax.inference import embedding
from nlm_jax.inference.forward import outputs_for
from nlm_jax.runtime.unstacking import kept_for
from nlm_jax.tasks.classify import Classify, MultiLabel
from nlm_jax.tasks.classify.labels import described
from nlm_jax.tasks.head_rows import Features, Outputs, Targets
from nlm_jax.tasks.heads import Answers, HeadTask, check_truncation_side
from nlm_jax.tasks.task import LoadedModel, Metrics, Prediction, Task

HYPOTHESIS = "This example is {}."
COSINE_SCALE = 20.0  # Sentence encoders are trained with it, so their softmax is about right.


class Asked(NamedTuple):
    """The labels of the texts that were asked about, if they have any."""

    targets: Targets | None


@dataclass(frozen=True)
class Entailment:
    """An NLI model reads each text with each label's hypothesis (Yin et al. 2019)."""

    hypotheses: tuple[str, ...]
    entailment: int  # its place among the model's outputs
    contradiction: int | None  # Each label is weighed against this, or else against the others.

    @classmethod
    def of(cls, hypotheses: tuple[str, ...], verdicts: Sequence[str], multi_label: bool) -> Self:
        """Find the outputs to read, in a model whose own classes are the `verdicts`."""

        def place(verdict: str) -> int | None:
            return next((n for n, v in enumerate(verdicts) if v.lower().startswith(verdict)), None)

        if (entailment := place("entail")) is None:
            raise NlmError(
                f"Zero-shot labels need a model with a class named entailment, and this one has "
                f"{listing(verdicts)}.\nChoose an NLI model, such as facebook/bart-large-mnli, or "
                f"a sentence encoder, such as {Task.default_model}."
            )
        if (against := place("contradict")) is None:
            against = -1 if entailment == 0 else 0
        return cls(hypotheses, entailment, against if multi_label else None)

    def __call__(self, model: LoadedModel, texts: Sequence[str]) -> tuple[Outputs, None]:
        check_truncation_side(model)
        pairs = [(text, hypothesis) for text in texts for hypothesis in self.hypotheses]
        encoded = model.spec.encode(pairs, model.max_length())
        cut = encoded.truncated.reshape(len(texts), -1).any(1).sum()
        console.warn_of(cut, f"text(s) were cut to fit {model.max_length()} tokens.")
        verdicts = outputs_for(model.module, encoded, model.mesh)
        against = 0 if self.contradiction is None else verdicts[:, self.contradiction]
        return np.reshape(verdicts[:, self.entailment] - against, (len(texts), -1)), None


@dataclass(frozen=True)
class Similarity:
    """A sentence encoder reads each text once, and its cosine with a label's text is the logit."""

    phrases: tuple[str, ...]

    def __call__(self, model: LoadedModel, texts: Sequence[str]) -> tuple[Outputs, Features]:
        kept, key = kept_for(model.module), (self, model.config.embed, model.config.data.prefix)
        if key not in kept:
            kept[key] = sentence_vectors(model, self.phrases)
        vectors = sentence_vectors(model, texts)
        return COSINE_SCALE * vectors @ kept[key].T, vectors


def sentence_vectors(model: LoadedModel, texts: Sequence[str]) -> Features:
    """Return each text's vector at length 1, from an encoder with no head."""
    if model.config.embed.pooling == "none":
        raise NlmError("Each text needs one vector.\nLeave out embed.pooling=none.")
    vectors, _ = embedding.embed(model.spec, model.module, model.mesh, texts, model.config)
    return embedding.normalized(np.array(vectors, np.float32))


def task_for_call(task: Task, spec: ModelSpec, config: RunConfig) -> Task:
    """Return what a call asks of a model: its own task, or a choice among the call's labels."""
    decode = config.decode
    is_encoder = spec.config.task in (None, "embed") and not spec.own_task
    is_zero_shot = bool(decode.labels or config.data.descriptions)
    if decode.max_novelty and (is_zero_shot or not spec.novelty):
        raise NlmError(
            f"{spec.name} has no record of what its training texts were like, so it gives no "
            "novelty.\nLeave out --max-novelty, or train a classifier with the default recipe on "
            "ten rows or more."
        )
    if not is_zero_shot:
        return task.for_call(config)
    if not (is_encoder or isinstance(task, Classify)):
        raise NlmError(
            f"Zero-shot labels need a sentence encoder, such as {Task.default_model}, or a "
            "classifier that was trained for entailment.\nChoose one, or an NLI model such as "
            "facebook/bart-large-mnli."
        )
    descriptions = read_descriptions(config.data.descriptions)
    labels = decode.labels or tuple(descriptions)
    _check(labels, decode)
    descriptions = described(descriptions, labels)
    classifier = MultiLabel(labels) if decode.multi_label else Classify(labels)
    if isinstance(task, Classify):
        template = decode.hypothesis or HYPOTHESIS
        hypotheses = tuple(template.replace("{}", descriptions.get(x) or x) for x in labels)
        return ZeroShot(classifier, Entailment.of(hypotheses, task.labels, decode.multi_label))
    if decode.multi_label:
        raise NlmError(
            "A sentence encoder only ranks the labels, and cannot judge each by itself.\n"
            "Leave out decode.multi_label, or choose an NLI model such as facebook/bart-large-mnli."
        )
    phrases = (descriptions.get(label) or in_words(label) for label in labels)
    template = decode.hypothesis or "{}"
    return ZeroShot(classifier, Similarity(tuple(template.replace("{}", p) for p in phrases)))


def _check(labels: Sequence[str], config: DecodeConfig) -> None:
    fewest = 1 if config.multi_label else 2
    if len({*labels}) < max(len(labels), fewest) or not all(labels):
        raise NlmError(
            f"The labels are {list(labels)}, but must be two or more, each once.\n"
            "To judge each label by itself, set decode.multi_label=true."
        )
    if "{}" not in (config.hypothesis or HYPOTHESIS):
        raise NlmError(
            f"decode.hypothesis is {config.hypothesis!r}.\n"
            f"Put {{}} where the label goes, as in {HYPOTHESIS!r}."
        )


@dataclass(frozen=True)
class ZeroShot(HeadTask):
    classifier: HeadTask  # the task for one label or for several, which takes the logits
    logits: Callable[[LoadedModel, Sequence[str]], tuple[Outputs, Features | None]]

    name: ClassVar = "classify"
    has_classes: ClassVar = True

    @property
    def labels(self) -> tuple[str, ...]:
        return self.classifier.labels

    @property
    def multi_label(self) -> bool:  # type: ignore[override]
        return self.classifier.multi_label

    def columns_of(self, spec: ModelSpec) -> Columns:
        """Try no columns first, since the model may have been trained on pairs."""
        return Columns()

    def adopt_labels(self, dataset: Dataset, order_is_given: bool) -> list[Example]:
        return self.classifier.adopt_labels(dataset, order_is_given)

    def targets(self, examples: Sequence[Example]) -> Targets:
        return self.classifier.targets(examples)

    def scores(self, outputs: Outputs, targets: Targets) -> Metrics:
        return self.classifier.scores(outputs, targets)

    def decisions(self, outputs: Outputs, targets: Targets) -> Decisions | None:
        return self.classifier.decisions(outputs, targets)

    def prediction(self, output: np.ndarray) -> Prediction:
        return self.classifier.prediction(output)

    def format_prediction(self, texts: Texts, prediction: Prediction) -> str:
        return self.classifier.format_prediction(texts, prediction)

    def check_texts(self, model: LoadedModel, fewest: int) -> None:
        """Accept single texts, although the model may have been trained on pairs."""

    def warm_up(self, model: LoadedModel) -> None:
        if isinstance(self.logits, Entailment):
            super().warm_up(model)
        else:  # `Model` compiles the encoder's shapes, so only the labels are left to read.
            self.logits(model, ["a"])

    def answers(self, model: LoadedModel, examples: Sequence[Example]) -> Answers:
        if any(len(example.texts) > 1 for example in examples):
            raise NlmError("Zero-shot labels are for single texts.\nGive one text, or one --text.")
        asked = Asked(None if examples[0].label is None else self.targets(examples))
        logits, features = self.logits(model, [example.texts[0] for example in examples])
        return Answers(logits, asked, features)
