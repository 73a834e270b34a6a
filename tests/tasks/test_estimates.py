"""Linear models, calibration and intervals, beside scikit-learn, SciPy and simulations."""

import re

import numpy as np
import pytest
import scipy.sparse
import scipy.special
import scipy.stats
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score

from nlm_jax import ops
from nlm_jax.config.run import TrainConfig
from nlm_jax.data.layouts.examples import Example
from nlm_jax.evaluation.calibration import (
    Calibration,
    Decisions,
    platt_scaling,
    temperature_scaling,
    toward_macro_f1,
)
from nlm_jax.evaluation.intervals import intervals, wilson
from nlm_jax.evaluation.linear import LinearProblem
from nlm_jax.tasks.classify import Classify
from nlm_jax.tasks.regress import Regress
from nlm_jax.tokenizers.scripts import WORD


def drawn_from(logits, generator):
    return (logits + generator.gumbel(size=logits.shape)).argmax(-1)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_the_linear_model_is_scikit_learns_on_the_rows_that_it_may_use(is_sparse):
    generator = np.random.default_rng(0)
    features = generator.normal(1, 0.4, (300, 6)).astype(np.float32)
    targets = drawn_from((features - 1) @ generator.normal(0, 3, (6, 3)), generator)
    weights, used = (1 + targets).astype(np.float32), np.arange(300) < 200
    scaled = features if is_sparse else features / np.sqrt(features[used].var(0).sum())
    theirs = LogisticRegression(C=3, tol=1e-8, max_iter=1000)
    theirs.fit(scaled[used], targets[used], weights[used])

    given = scipy.sparse.csr_matrix(features) if is_sparse else features
    problem = LinearProblem(ops.cross_entropy, 3, targets, weights, np.arange(300))
    ours = scipy.special.softmax(problem.fit(given, used, 3)(given), axis=-1)
    assert_allclose(ours, theirs.predict_proba(scaled), atol=0.02)


@pytest.mark.parametrize("scale", [0.2, 4])
def test_temperature_scaling_finds_the_scale_that_drew_the_labels(scale):
    generator = np.random.default_rng(0)
    logits = generator.normal(0, 2, (5000, 4))
    found = temperature_scaling(logits / scale, drawn_from(logits, generator))
    assert (found.scale, np.any(found.shift)) == (pytest.approx(scale, rel=0.05), False)


def test_a_lean_restores_a_neglected_class_and_weights_favour_it():
    generator, lean = np.random.default_rng(0), np.array([2.0, 0.0])
    logits = generator.normal([-1.5, 1.5], 1.5, (20_000, 2))
    targets, neglecting = drawn_from(logits, generator), 3 * (logits - lean)
    found = temperature_scaling(neglecting, targets, lean)
    assert (found.scale, -np.diff(found.shift)[0]) == pytest.approx((1 / 3, 2), rel=0.05)
    favoured = temperature_scaling(neglecting, targets, lean, np.where(targets == 0, 5, 1))
    assert -np.diff(favoured.shift)[0] == pytest.approx(2 + np.log(5), rel=0.05)


def test_eight_right_answers_give_the_rule_of_successions_confidence():
    logits = np.tile([3.0, 0.0], (8, 1))
    calibrated = temperature_scaling(logits, np.zeros(8, int))(logits)
    assert scipy.special.softmax(calibrated[0])[0] == pytest.approx(9 / 10, abs=1e-3)


def test_several_labels_get_a_threshold_as_good_as_the_best_one():
    generator = np.random.default_rng(0)
    logits = generator.normal(-4, 2, (2000, 20))
    flags = generator.random(logits.shape) < scipy.special.expit(logits)
    timid = logits / 3 - 2  # which never reaches a half
    line = platt_scaling(timid, flags)
    best = max(f1_score(flags, logits > t, average="micro") for t in np.linspace(-3, 1, 21))
    assert f1_score(flags, line(timid) > 0, average="micro") > best - 0.005
    assert line.scale == pytest.approx(3, rel=0.05)


def test_the_calibration_error_weighs_each_bins_gap_by_its_size():
    decisions = Decisions(np.array([0.95, 1.0, 0.9, 0.55]), np.array([True, True, False, True]))
    assert decisions.calibration_error() == pytest.approx(0.75 * (0.95 - 2 / 3) + 0.25 * 0.45)


@pytest.mark.parametrize(("right", "rows"), [(0, 5), (16, 16), (43, 77)])
def test_wilsons_interval_is_scipys(right, rows):
    theirs = scipy.stats.binomtest(right, rows).proportion_ci(method="wilson")
    assert wilson(right / rows, rows) == pytest.approx(tuple(theirs), abs=1e-4)


@pytest.mark.parametrize("metric", ["macro_f1", "rmse"])
def test_a_bootstrapped_interval_holds_the_true_score_about_nineteen_times_in_twenty(metric):
    generator = np.random.default_rng(0)
    if metric == "rmse":
        task, outputs = Regress(), generator.normal(size=(50_000, 1))
        targets = outputs[:, 0] + generator.normal(size=50_000)
    else:
        task, outputs = Classify(("a", "b", "c")), generator.normal(0, 2, (50_000, 3))
        targets = drawn_from(outputs, generator)
    truth, held, widths, values = task.scores(outputs, targets)[metric], 0, [], []
    for sample in np.arange(40 * 150).reshape(40, 150):

        def scorer(rows, sample=sample):
            return task.scores(outputs[sample[rows]], targets[sample[rows]])

        values.append(scorer(np.arange(150))[metric])
        low, high = intervals(scorer, 150, 150)[metric]
        held += low <= truth <= high
        widths.append(high - low)
    assert held >= 35
    assert np.mean(widths) == pytest.approx(2 * 1.96 * np.std(values), rel=0.25)


@pytest.mark.parametrize(("counts", "ratio"), [((2, 38), 19), ((5000, 95_000), 1)])
def test_a_class_is_weighed_up_only_where_it_has_few_rows(counts, ratio):
    examples = [Example((), label, "", 0) for label in np.repeat(["a", "b"], counts).tolist()]
    task = Classify().from_examples("", examples, TrainConfig(class_weights="rare"))
    assert task.class_weights["a"] / task.class_weights["b"] == pytest.approx(ratio, rel=0.03)
    assert task.aims_at_macro_f1


@pytest.mark.parametrize(("gap", "gain"), [(1.5, 0.05), (8, -0.002)])
def test_the_shift_toward_rare_classes_nearly_reaches_the_best_macro_f1(gap, gain):
    generator = np.random.default_rng(0)
    targets = (generator.random(40_000) < 0.05).astype(int)
    odds = gap * generator.normal(gap * (targets - 0.5)) + np.log(0.05 / 0.95)  # by Bayes' rule
    logits = np.stack([np.zeros_like(odds), odds], axis=1)
    line = toward_macro_f1(Calibration(), logits[:1000])
    found = f1_score(targets, line(logits).argmax(1), average="macro")
    by_threshold = [f1_score(targets, odds > -t, average="macro") for t in np.linspace(0, 3, 13)]
    assert found > max(max(by_threshold) - 0.01, by_threshold[0] + gain)


def test_the_only_row_of_a_class_does_not_set_the_temperature():
    examples = [Example((), label, "", 0) for label in "ab" * 20 + "c"]
    task = Classify().from_examples("", examples, TrainConfig())
    targets = task.targets(examples)
    logits = np.eye(3)[targets] + np.random.default_rng(0).normal(0, 0.5, (41, 3)) - [0, 0, 9]
    assert (
        task.calibration(logits, targets).scale
        == temperature_scaling(logits[:-1], targets[:-1]).scale
    )


def test_word_counts_find_terms_in_any_script():
    assert re.findall(WORD, "Größe, हिन्दी 很好!") == ["Größe", ",", "हिन्दी", "很", "好", "!"]
