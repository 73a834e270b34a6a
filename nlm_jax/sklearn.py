"""A text classifier and a text regressor for scikit-learn."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
import scipy.sparse
from jaxtyping import Float
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score
from sklearn.preprocessing import LabelEncoder, MultiLabelBinarizer
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
)

from nlm_jax import console
from nlm_jax.api.model import Model
from nlm_jax.api.train import train
from nlm_jax.config.settings import flatten
from nlm_jax.data.formats.text import tidy
from nlm_jax.data.layouts.examples import GRADES, are_flags, are_grades

__all__ = ["TextClassifier", "TextRegressor"]
COLUMNS = ("text", "pair")
# The labels are a program's, and so are taken as they are.
USUAL = {"data.keep_totals": True, "data.decimal": "point", "train.round_shapes": True}
# A regressor has nothing to calibrate, so it learns from every row unless one of these is set.
SCORING = {"data.eval", "data.eval_share", "train.folds", "train.keep_best", "train.patience"}


class _TextEstimator(BaseEstimator):
    """This base holds what the classifier and the regressor share."""

    model_: Model

    def __init__(
        self,
        model: str | Path | None = None,
        settings: Mapping[str, Any] | None = None,
        verbose: bool = False,
    ) -> None:
        self.model = model
        self.settings = settings
        self.verbose = verbose

    def set_params(self, **params: Any) -> Self:
        """Set parameters and return `self`. A name like `settings__optim.lr` sets one setting."""
        of_settings = [name for name in params if name.startswith("settings__")]
        changes = {name.removeprefix("settings__"): params.pop(name) for name in of_settings}
        super().set_params(**params)
        if changes:
            self.settings = flatten(self.settings or {}) | changes
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = True
        tags.input_tags.one_d_array = True
        tags.input_tags.two_d_array = False
        return tags

    def _trained(
        self, task: str, columns: list[list[str]], labels: list[Any], usual: dict[str, Any]
    ) -> Model:
        check_consistent_length(columns[0], labels)
        table = dict(zip(COLUMNS, columns, strict=False))
        with TemporaryDirectory() as out, console.quietly(not self.verbose, but_warnings=True):
            options: Any = {"text": list(table), "label": "label", "settings": USUAL | usual}
            options["settings"] |= flatten(self.settings or {})
            model = train(
                task, model=self.model, data=table | {"label": labels}, out=out, **options
            )
            return model._detached()

    def _predictions(self, X: Any) -> list[dict[str, Any]]:
        check_is_fitted(self)
        return self.model_(*_columns(X))


class TextClassifier(ClassifierMixin, _TextEstimator):
    """A scikit-learn classifier that fine-tunes a Transformer on texts.

    `model` and `settings` are as in `nlm_jax.train`, and `verbose` shows the progress of training.
    After `fit`, `model_` is the trained `Model` and `classes_` lists the classes.
    """

    classes_: np.ndarray
    _names: list[str]
    _label_form: str

    def fit(self, X: Any, y: Any) -> Self:
        """Fine-tune the model, and return `self`.

        `X` is a list or a column of texts, or two columns for pairs of texts. `y` has one class for
        each text. For multi-label classification, it has a list of classes or a row of zeros and
        ones for each text.
        """
        y = _without_a_lone_column(y)
        form = _label_form(y)
        if form == "one":
            check_classification_targets(y := column_or_1d(y, warn=True))
            places = (encoder := LabelEncoder()).fit_transform(y)
        elif form == "lists":
            if are_grades([list(map(str, row)) for row in y]):
                raise ValueError(f"The rows of y {GRADES}")
            flags = (encoder := MultiLabelBinarizer()).fit_transform(y)
        else:
            flags = (
                y.toarray()
                if scipy.sparse.issparse(y)
                else np.array(y if hasattr(y, "columns") else [*y])
            )
            encoder = LabelEncoder().fit(range(flags.shape[1]))
        has_names = form == "flags" and hasattr(y, "columns")
        classes = np.asarray(y.columns) if has_names else encoder.classes_
        if len(classes) < 2:
            raise ValueError("y has only one class, and a classifier needs at least two.")
        names = _names(classes, form)
        usual: dict[str, Any] = {"data.exact_labels": True}
        if form == "one":
            labels: list[Any] = [names[place] for place in places]
            usual["data.label_separator"] = "none"
        else:
            labels = [[names[place] for place in np.flatnonzero(row)] for row in flags]
        model = self._trained("classify", _columns(X), labels, usual)
        # Nothing has changed before here, so a fit that fails leaves the estimator as it was.
        self.model_ = model
        self.classes_ = classes
        self._names = names
        self._label_form = form
        return self

    def predict_proba(self, X: Any) -> Float[np.ndarray, "texts classes"]:
        """Return each text's class probabilities, in the order of `classes_`.

        A class that no training row had gets a probability of 0.
        """
        rows = [[p["scores"].get(name, 0.0) for name in self._names] for p in self._predictions(X)]
        return np.reshape(rows, (-1, len(self.classes_)))

    def predict(self, X: Any) -> np.ndarray:
        """Return each text's class or, for a multi-label classifier, a row of zeros and ones."""
        scores = self.predict_proba(X)
        if self._label_form == "one":
            return self.classes_[scores.argmax(1)]
        return (scores > 0.5).astype(int)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy. A multi-label prediction counts only if all its labels are right."""
        predicted = self.predict(X)
        y = _without_a_lone_column(y) if self._label_form == "one" else y
        if _label_form(y) == "lists":  # They may hold a class that training lacked.
            chosen = (self.classes_[row > 0] for row in predicted)
            both = MultiLabelBinarizer().fit_transform([*y, *chosen])
            y, predicted = np.split(both, 2)
        return float(accuracy_score(y, predicted, sample_weight=sample_weight))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


class TextRegressor(RegressorMixin, _TextEstimator):
    """A scikit-learn regressor that fine-tunes a Transformer on texts.

    `model` and `settings` are as in `nlm_jax.train`, and `verbose` shows the progress of training.
    After `fit`, `model_` is the trained `Model`.
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Fine-tune the model, and return `self`.

        `X` is a list or a column of texts, or two columns for pairs of texts. `y` has one number
        for each text.
        """
        y = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=float, input_name="y")
        usual = {} if flatten(self.settings or {}).keys() & SCORING else {"data.eval_share": 0}
        self.model_ = self._trained("regress", _columns(X), y.tolist(), usual)
        return self

    def predict(self, X: Any) -> Float[np.ndarray, " texts"]:
        """Return the predicted number for each text."""
        return np.array([prediction["value"] for prediction in self._predictions(X)], float)


def _columns(X: Any) -> list[list[str]]:
    is_whole = hasattr(X, "shape") or isinstance(X, str | Mapping)
    table = np.asarray(X if is_whole else list(X), object)
    table = table[:, None] if table.ndim == 1 else table
    if table.ndim != 2 or table.shape[1] not in (1, 2):
        raise ValueError("X must be a list or a column of texts, or two columns for pairs of them.")
    for (row, _), text in np.ndenumerate(table):
        if not isinstance(text, str):
            raise ValueError(f"Row {row} of X is {text!r}, which is not a text.")
    return [list(map(str, column)) for column in table.T]


def _without_a_lone_column(y: Any) -> Any:
    """Turn rows of one label each into a column of classes."""
    if isinstance(y, list | tuple) or getattr(y, "ndim", None) == 1:
        rows = list(_rows(y))
        if rows and all(isinstance(r, list | tuple | np.ndarray) and len(r) == 1 for r in rows):
            return [label for (label,) in rows]
    return y


def _label_form(y: Any) -> str:
    if y is None:
        raise ValueError("The classifier requires y to be passed, but the target y is None.")
    if getattr(y, "ndim", 1) == 1 and all(
        isinstance(row, list | tuple | set | np.ndarray) for row in _rows(y)
    ):
        is_table = len({len(row) for row in y}) == 1 and all({*row} <= {0, 1} for row in y)
        return "flags" if is_table and not any(isinstance(row, set) for row in y) else "lists"
    return "flags" if type_of_target(y) == "multilabel-indicator" else "one"


def _rows(y: Any) -> Any:
    return y if hasattr(y, "__iter__") else np.asarray(y)


def _names(classes: Any, form: str) -> list[str]:
    """Return the classes' own names if a table's cells can hold those, or else numbered ones."""
    names = list(map(str, classes))
    is_plain = all(name and name == tidy(name) for name in names) and len({*names}) == len(names)
    if is_plain and (form == "one" or not are_flags((*names,))):
        return names
    return [f"class_{place}" for place in range(len(names))]
