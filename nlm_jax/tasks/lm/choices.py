"""A language model scored on questions with choices, perhaps after some solved ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.special

from nlm_jax.config.run import Source
from nlm_jax.data.layouts.choices import read_choices
from nlm_jax.errors import BadText, NlmError
from nlm_jax.tasks.next_token import WritingTask
from nlm_jax.tasks.task import LoadedModel, announced


def evaluate_choices(
    task: WritingTask, model: LoadedModel, source: Source, as_chat: bool
) -> dict[str, Any]:
    """Take the likeliest choice as the answer. `accuracy_norm` divides by their lengths."""
    examples = announced(read_choices(source, model.config.data)).examples
    space = "" if as_chat else " "
    pairs = [
        (_prompt(example, shots, model.config.decode.system, as_chat), space + choice)
        for example, shots in zip(examples, _shots(model, examples), strict=True)
        for choice in example.texts[1:]
    ]
    ends = np.cumsum([len(example.texts) - 1 for example in examples])
    try:
        scores = np.split(task.score(model, pairs), ends[:-1])
    except BadText as error:
        example = examples[ends.searchsorted(error.index, "right")]
        fewer = (
            " The shots count too, so lowering eval.shots helps." if model.config.eval.shots else ""
        )
        raise NlmError(f"{example.path}, line {example.line}: {error.problem}{fewer}") from None
    found = [
        [
            sums.argmax() == example.label,
            (sums / [len(choice) for choice in example.texts[1:]]).argmax() == example.label,
            -scipy.special.log_softmax(sums)[example.label],
        ]
        for sums, example in zip(scores, examples, strict=True)
    ]
    means = zip(("accuracy", "accuracy_norm", "loss"), np.mean(found, 0).tolist(), strict=True)
    return dict(means) | {"rows": len(examples)}


def _shots(model: LoadedModel, examples: Sequence[Any]) -> list[list[Any]]:
    """Draw the solved examples for each question. None of them is that question."""
    options, pool = model.config.eval, examples
    if options.shots_from and not options.shots:
        raise NlmError("eval.shots_from needs a number of shots.\nSet eval.shots, as to 5.")
    if not options.shots:
        return [[] for _ in examples]
    if options.shots_from:
        pool = announced(read_choices(options.shots_from, model.config.data)).examples
    generator = np.random.RandomState(options.seed)
    # One question may come with several sets of choices, and any of them could give it away.
    _, questions = np.unique([hash(e.texts[0]) for e in (*pool, *examples)], return_inverse=True)
    drawn = []
    for example, question in zip(examples, questions[len(pool) :], strict=True):
        others = np.flatnonzero(questions[: len(pool)] != question)
        if len(others) < options.shots:
            raise NlmError(
                f"eval.shots is {options.shots}, but {pool[0].path} has only {len(others)} "
                f"question(s) other than that of {example.path}, line {example.line}.\n"
                "Lower it, or give more solved questions as eval.shots_from."
            )
        drawn.append([pool[at] for at in generator.choice(others, options.shots, replace=False)])
    return drawn


def _prompt(example: Any, shots: Sequence[Any], system: str | None, as_chat: bool) -> Any:
    """Put the solved questions first, as lm-evaluation-harness lays them out."""
    solved = [(shot.texts[0], shot.texts[1 + shot.label]) for shot in shots]
    if not as_chat:
        return "".join(f"{question} {answer}\n\n" for question, answer in solved) + example.texts[0]
    turns = [] if system is None else [("system", system)]
    for question, answer in solved:
        turns += [("user", question), ("assistant", answer)]
    return [{"role": role, "content": text} for role, text in (*turns, ("user", example.texts[0]))]
