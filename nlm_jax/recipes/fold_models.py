"""The report's explanations of mistakes, each by the model that made it."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import numpy as np

from nlm_jax.data.layouts.examples import Example
from nlm_jax.inference import explanation
from nlm_jax.parameters import join_parameters, split_parameters
from nlm_jax.recipes.adaptive_data import AdaptiveData
from nlm_jax.runtime import hosts
from nlm_jax.tasks.head_rows import HeadRows, Indices, Outputs
from nlm_jax.tasks.heads import HeadTask
from nlm_jax.tasks.task import LoadedModel

EXPLAINED = 10  # of the report's mistakes


class FoldModels:
    """The models of cross-validation, kept on disk until the report is written."""

    def __init__(self) -> None:
        self._scratch = TemporaryDirectory()
        self._outlines: dict[int, tuple[Any, Any, list[tuple[Any, Any]]]] = {}

    def __contains__(self, fold: int) -> bool:
        """Say whether a fold's model is here. One from before the run resumed is not."""
        return fold in self._outlines

    def __setitem__(self, fold: int, model: Any) -> None:
        graph, parameters = split_parameters(model)
        arrays, tree = jax.tree.flatten(parameters)
        np.savez(self._file(fold), *arrays)
        self._outlines[fold] = graph, tree, [(array.dtype, array.sharding) for array in arrays]

    def __getitem__(self, fold: int) -> Any:
        graph, tree, kinds = self._outlines[fold]
        with np.load(self._file(fold)) as stored:
            each = zip(stored.values(), kinds, strict=True)
            # NumPy's format has no name for bfloat16.
            arrays = [jax.device_put(array.view(dtype), place) for array, (dtype, place) in each]
        return join_parameters(graph, jax.tree.unflatten(tree, arrays))

    def _file(self, fold: int) -> Path:
        return Path(self._scratch.name, f"{fold}.npz")


def can_explain(task: HeadTask, module: Any) -> bool:
    """Say whether the first host, which writes the report alone, can explain this model."""
    is_able = task.has_one_target and explanation.can_explain(module)
    return is_able and not hosts.are_several()


def explained_mistakes(
    data: AdaptiveData,
    scored: HeadRows,
    outputs: Outputs,
    wrong: Sequence[Example],
    saved: LoadedModel,
    fold_of: Indices | None,
    fold_models: FoldModels,
) -> dict[int, Any]:
    """Score the words of the worst mistakes. `fold_of` is None for rows that were held out."""
    if not wrong or (data.in_windows and len(wrong[0].texts) > 1):
        return {}
    places = [scored.examples.index(example) for example in wrong[:EXPLAINED]]
    by_fold: dict[int | None, list[int]] = defaultdict(list)
    for rank, place in enumerate(places):
        fold = None if fold_of is None else int(fold_of[place])
        if fold is None or fold in fold_models:
            by_fold[fold].append(rank)
    # They share one shape, and each costs about as much as two steps of training.
    length = int(scored.subset(np.array(places)).sizes.max())
    found = {}
    for fold, ranks in by_fold.items():
        module = saved.module if fold is None else fold_models[fold]
        explainer = explanation.Explainer(
            data.spec, module, saved.mesh, data.max_length, data.in_windows
        )
        for rank in ranks:
            texts, output = wrong[rank].texts, int(outputs[places[rank]].argmax())
            words = explainer.explain(texts, output, 2 * explanation.FEWEST_POINTS, length)
            found[rank] = explanation.pieces_of(texts, explanation.as_fields(words))
    return found
