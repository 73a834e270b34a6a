"""The estimators in scikit-learn's own checks and tools, and a model as a pickle."""

import gc
import pickle
import shutil
from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import estimator_checks

import nlm_jax
from nlm_jax.sklearn import TextClassifier, TextRegressor
from tests import helpers

pytestmark = pytest.mark.slow
QUICK = {"train.steps": 200, "optim.lr": 5e-3, "mesh.data": 1, "train.precision": "float32"}
QUICK |= {"data.eval_share": 0}  # Folds would make each fit several times as long.
TEXTS, LABELS = map(list, zip(*helpers.reviews(120), strict=True))
WORDS = helpers.VOCABULARY[5:23]


class OnNumbers:
    """scikit-learn's checks give tables of numbers, and here each number stands for a word."""

    def _as_texts(self, X):
        return [" ".join(WORDS[int(3 * x) % len(WORDS)] for x in row) for row in np.asarray(X)]

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.input_tags.one_d_array, tags.input_tags.two_d_array = False, True
        return tags

    def fit(self, X, y):
        return super().fit(self._as_texts(X), y)

    def _predictions(self, X):
        return super()._predictions(self._as_texts(X))


class Classifier(OnNumbers, TextClassifier):
    pass


class Regressor(OnNumbers, TextRegressor):
    pass


# The others are about X as numbers: its type, its number of features, NaN, sparse matrices.
FOR_BOTH = """estimator_cloneable estimator_repr estimator_tags_renamed valid_tag_types mixin_order
no_attributes_set_in_init do_not_raise_errors_in_init_or_set_params parameters_default_constructible
get_params_invariance set_params estimators_unfitted estimators_fit_returns_self
estimators_overwrite_params dont_overwrite_parameters supervised_y_no_nan requires_y_none"""
CHECKS = [(kind, name) for kind in (Classifier, Regressor) for name in FOR_BOTH.split()]
CHECKS += [(Regressor, "regressors_int"), (Regressor, "supervised_y_2d")]
CHECKS += [
    (Classifier, name) for name in ("estimators_pickle", "fit_idempotent", "pipeline_consistency")
]
CHECKS += [
    (Classifier, f"classifiers_{name}")
    for name in ("one_label", "regression_target", "multilabel_representation_invariance")
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("kind", "name"), CHECKS)
def test_scikit_learns_own_checks_pass(tiny_bert, kind, name):
    estimator = kind(str(tiny_bert), QUICK | {"train.steps": 1})
    getattr(estimator_checks, f"check_{name}")(kind.__name__, estimator)


def test_five_folds_compile_nothing_after_the_first(tiny_bert):
    compiled, counts = [], []

    def listener(event, _, **__):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    def scoring(estimator, X, y):
        score = estimator.score(X, y)
        counts.append(len(compiled))
        return score

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        estimator, y = (
            TextClassifier(tiny_bert, QUICK | {"train.seed": 77, "train.folds": 1}),
            pd.Series(LABELS) == "positive",
        )
        scores = cross_val_score(estimator, pd.Series(TEXTS), y, scoring=scoring)
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert scores.min() > 0.9 and counts == counts[:1] * 5 and counts[0] > 0


def test_a_search_over_a_pipeline_finds_the_rate_that_learns(tiny_bert, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    column = FunctionTransformer(partial(pd.DataFrame.get, key="review"))
    pipeline = make_pipeline(column, TextRegressor(tiny_bert, QUICK))
    table, stars = pd.DataFrame({"review": TEXTS}), [4.5 if y == "positive" else 1 for y in LABELS]
    search = GridSearchCV(pipeline, {"textregressor__settings__optim.lr": [1e-7, 5e-3]}, cv=2)
    assert search.fit(table, stars).best_params_ == {"textregressor__settings__optim.lr": 5e-3}
    assert search.score(table, stars) > 0.9 and list(tmp_path.iterdir()) == []


def test_classes_come_back_as_they_were_given(tiny_bert):
    estimator = TextClassifier(tiny_bert, QUICK)
    odd = [" a" if label == "positive" else "a" for label in LABELS]
    assert estimator.fit(TEXTS, odd).predict(TEXTS).tolist() == odd
    lists = [[y, *["film"] * ("film" in text)] for text, y in zip(TEXTS, LABELS, strict=True)]
    estimator.set_params(**{"settings__train.steps": 300}).fit(TEXTS, lists)
    assert estimator.classes_.tolist() == ["film", "negative", "positive"]
    assert estimator.predict(["a great film", "a dull book"]).tolist() == [[1, 0, 1], [0, 1, 0]]
    assert estimator.score(TEXTS, lists) > 0.9
    with pytest.raises(ValueError, match="Row 1 of X is nan"):
        estimator.predict(pd.Series(["a", np.nan]))


def test_a_pickle_needs_no_folder(trained, tmp_path):
    model = nlm_jax.load(
        shutil.copytree(trained, tmp_path / "run"), settings={"decode.min_confidence": 0.99}
    )
    stored = pickle.dumps(model)
    shutil.rmtree(tmp_path / "run")
    again = pickle.loads(pickle.dumps(pickle.loads(stored)))
    gc.collect()
    texts = [*TEXTS, "great dull"]
    assert (again(texts), again.results) == (model(texts), model.results)
    np.testing.assert_array_equal(again.embed(texts), nlm_jax.load(trained).embed(texts))
