"""An encoder at work: under a fine-tuned head, filling masks, or bare."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NoReturn

from jax.sharding import Mesh

from nlm_jax import console
from nlm_jax.config.architecture import NetworkConfig
from nlm_jax.config.run import RunConfig, Source
from nlm_jax.config.settings import apply
from nlm_jax.data.corpus import read_corpus
from nlm_jax.data.examples import Example
from nlm_jax.data.readers import OF_LABELS, READERS
from nlm_jax.errors import BadText, NlmError
from nlm_jax.hub.folder import ModelFolder
from nlm_jax.tasks import encoder_task, mlm
from nlm_jax.tasks.encoder_task import EncoderTask, Split, check_kind_of_labels
from nlm_jax.tasks.filling import fills_for
from nlm_jax.tasks.spans import Spans, tokenised

MASK = "[MASK]"  # which stands for any model's own mask token
Examples = Sequence[tuple[str, ...]]


class BareEncoder:
    def __init__(self, folder: ModelFolder, precision: str, mesh: Mesh) -> None:
        self._folder, self._mesh = folder, mesh
        self.module: Any = self._load(folder.network_config(precision=precision))

    def _load(self, config: NetworkConfig) -> Any:
        return self._folder.encoder(config, self._mesh)

    def predict(self, examples: Examples, config: RunConfig) -> list[dict[str, Any]]:
        self._refuse()

    def evaluate(self, source: Source, config: RunConfig) -> dict[str, Any]:
        self._refuse()

    def stream(self, text: str, config: RunConfig) -> Iterator[str]:
        raise NlmError(f"{self._folder.name} does not write text.\nCall the model instead.")

    def _refuse(self) -> NoReturn:
        if own := self._folder.own_task:
            raise NlmError(
                f"{self._folder.name} was trained for the task {own}, whose code is not stored.\n"
                f"In Python, pass it as load(..., task={own}())."
            )
        if not self._folder.config.architecture.heads:
            raise NlmError(f"{self._folder.name} has no head to predict with.\nUse nlm embed.")
        if not self._folder.lacks("mlm", ["word_head"]):  # It has one that we cannot run.
            self._folder.check_masking(1)
        raise NlmError(
            f"{self._folder.name} has no head to predict with.\n"
            f"Train one: nlm train classify --model {self._folder.name} --data FILE"
        )

    def _max_length(self, config: RunConfig, usual: int | None = None) -> int:
        folder = self._folder
        limits = folder.config.network.max_positions, folder.tokenizer.max_length, usual
        stored = folder.details.get("max_length", min(filter(None, limits)))
        return int(config.data.max_length or stored)


class FineTuned(BareEncoder):
    def __init__(
        self, folder: ModelFolder, precision: str, mesh: Mesh, task: EncoderTask | None = None
    ) -> None:
        stated = folder.config
        self._task = task or encoder_task(str(stated.task), stated.multi_label).with_labels(
            stated.labels
        )
        super().__init__(folder, precision, mesh)

    def _load(self, config: NetworkConfig) -> Any:
        stated, task = self._folder.config, self._task
        head, new = stated.head(task.name, task.outputs), self._folder.new_layers
        return self._folder.classifier(task.name, config, head, self._mesh, new)

    def predict(self, examples: Examples, config: RunConfig) -> list[dict[str, Any]]:
        if not examples:
            return []
        self._check_texts(min(map(len, examples)))
        split = self._split([Example(texts, None, "", 0) for texts in examples], config)
        return split.predictions(split.outputs(self.module, self._mesh))

    def _check_texts(self, count: int) -> None:
        name, task = self._folder.name, self._task.name
        if task == "choose" and count < 3:
            raise NlmError(f"{name} picks one of several choices.\nGive --pair for each of them.")
        if task == "answer" and count < 2:
            raise NlmError(f"{name} finds the answer in a context.\nGive that with --pair.")
        trained_on = {"tag": 1, "answer": 2, "choose": 0}.get(task, len(self._folder.columns.text))
        if trained_on not in (0, count):
            trained, remedy = (
                ("pairs", "Give") if trained_on == 2 else ("single texts", "Leave out")
            )
            raise NlmError(f"{name} was trained on {trained}.\n{remedy} --pair.")

    def evaluate(self, source: Source, config: RunConfig) -> dict[str, Any]:
        folder, task = self._folder, self._task
        data = config.data
        if not any(getattr(data, key) for key in OF_LABELS):
            stored = {key: folder.details[key] for key in OF_LABELS if key in folder.details}
            data = apply(config, {"data": stored}).data
        dataset = READERS[task.name](source, data, folder.columns)
        console.say(dataset.describe())
        check_kind_of_labels(dataset, task)
        examples = task.adopt_labels(dataset, order_is_given=not folder.details)
        task.check(examples)
        split = self._split(examples, config)
        return split.metrics(split.outputs(self.module, self._mesh)) | {"rows": len(examples)}

    def _split(self, examples: Sequence[Example], config: RunConfig) -> Split:
        max_length = self._max_length(config, self._task.usual_length)
        if config.data.windows is None:
            config = apply(config, {"data.windows": self._folder.details.get("windows")})
        split = self._task.split(examples, self._folder, max_length, config)
        what = "question(s)" if self._task.name == "answer" else "text(s)"
        console.warn_of(split.truncated.sum(), f"{what} were cut to fit {max_length} tokens.")
        return split


class MaskFiller(BareEncoder):
    def _load(self, config: NetworkConfig) -> Any:
        return self._folder.masked_model(config, self._folder.tells_next_sentences, self._mesh)

    @cached_property
    def mask(self) -> str:
        self._folder.check_masking(1)
        return self._folder.tokenizer.tokens([self._folder.tokenizer.mask_id or 0])[0]

    def has_mask(self, texts: tuple[str, ...]) -> bool:
        return any(mask in text for text in texts for mask in (MASK, self.mask))

    def predict(self, examples: Examples, config: RunConfig) -> list[dict[str, Any]]:
        folder, mask = self._folder, self.mask
        for index, texts in enumerate(examples):
            if not self.has_mask(texts):
                raise BadText(
                    index,
                    texts[0],
                    "has no mask to fill."
                    f"\nWrite {MASK} for each token that is to be filled in. To classify texts, "
                    f"train a head: nlm train classify --model {folder.name} --data FILE",
                )
        if not examples:
            return []
        spelled = [tuple(text.replace(MASK, mask) for text in texts) for texts in examples]
        windowed = folder.windows(spelled, max_length := self._max_length(config))
        if windowed.encoded.truncated.any():
            raise NlmError(
                f"The first text of a long pair may take only half of {max_length} tokens.\n"
                "Shorten it, or give both as one text."
            )
        return [
            {"fills": f} for f in fills_for(self.module, windowed, folder.tokenizer, self._mesh)
        ]

    def evaluate(self, source: Source, config: RunConfig) -> dict[str, Any]:
        folder, details = self._folder, self._folder.details
        corpus = read_corpus(source, config.data, folder.columns)
        console.say(corpus.describe())
        folder.check_masking(length := self._max_length(config, mlm.USUAL_LENGTH))
        whole = range(corpus.characters)
        text = tokenised(corpus, whole, folder.tokenizer, details.get("whole_words", False))
        pairs = details.get("next_sentence", folder.tells_next_sentences)
        spans = Spans(text, folder.tokenizer, length, pairs)
        masked = mlm.MaskedText(spans, folder, details.get("mask_share", config.train.mask_share))
        if not masked.can_be_scored:
            raise NlmError(
                f"{corpus.source} is too short for a token to be masked.\nGive more text."
            )
        return masked.metrics(self.module, self._mesh) | {"tokens": spans.tokens}
