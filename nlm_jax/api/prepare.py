"""Everything that comes before training: reading, splitting, checking and describing the data."""

from dataclasses import dataclass

from nlm_jax import console
from nlm_jax.config.run import RunConfig
from nlm_jax.data.columns import Columns
from nlm_jax.data.examples import Dataset, Example, label_kind, read_dataset
from nlm_jax.data.split import seen_in_both, stratified_split
from nlm_jax.errors import NlmError, excerpt
from nlm_jax.hub.folder import ModelFolder
from nlm_jax.tasks import TASKS, SequenceTask
from nlm_jax.tasks.fine_tuning import Split


@dataclass(frozen=True)
class Prepared:
    folder: ModelFolder
    task: SequenceTask
    keeps_output_layer: bool
    columns: Columns
    max_length: int
    train: Split
    held_out: Split
    fingerprints: dict[str, str | None]  # of what each of these keys pointed to

    def describe(self) -> list[str]:
        """Class counts and truncation for each split."""
        lines = []
        for name, split in (("Training", self.train), ("Evaluation", self.held_out)):
            if split.examples:
                cut = split.encoded.truncated
                lines += [
                    f"{name} on {len(cut):,} examples: {self.task.describe(split.targets)}",
                    f"  {cut.mean():.1%} truncated ({cut.sum():,}) at {self.max_length} tokens",
                ]
        if not self.held_out.examples:
            return [*lines, "Nothing is held out, so the last model is kept, without a score."]
        both = seen_in_both(self.train.examples, self.held_out.examples)
        lines.append(
            f"Texts in both splits: {len(both):,}" + (", which flatter the score" * bool(both))
        )
        return lines + [f"  {e.place}: {excerpt(' | '.join(e.texts))}" for e in both[:5]]


def prepare(config: RunConfig, model: str) -> Prepared:
    """The data is checked first, since a model may take minutes to download."""
    kind, data = label_kind(config.task), config.data
    if data.train is None:
        raise NlmError("There is nothing to train on.\nName a file with --data.")
    dataset = _announced(read_dataset(data.train, data, kind))
    fingerprints = {"data.train": dataset.fingerprint(), "data.eval": None}
    train, held_out = dataset.examples, list[Example]()
    if data.eval is not None:
        other = _announced(read_dataset(data.eval, data, kind, dataset.columns))
        held_out, fingerprints["data.eval"] = other.examples, other.fingerprint()
    elif data.eval_share:
        train, held_out = stratified_split(train, TASKS[config.task].strata(train), data.eval_share)
    task = TASKS[config.task].from_examples(data.train, train, config.train)
    task.targets(held_out)  # refuses a label that training lacks, before the model is fetched

    folder = ModelFolder(model)
    fingerprints["model.name"] = folder.fingerprint()
    continued = task.continuing(folder.config.labels if folder.config.task == task.name else ())
    task = continued or task
    max_length = data.max_length or folder.config.encoder.max_positions

    def split(examples: list[Example]) -> Split:
        encoded = folder.encode([example.texts for example in examples], max_length)
        return Split(examples, encoded, task.targets(examples))

    splits = split(train), split(held_out)
    return Prepared(
        folder, task, bool(continued), dataset.columns, max_length, *splits, fingerprints
    )


def _announced(dataset: Dataset) -> Dataset:
    console.say(dataset.describe())
    return dataset
