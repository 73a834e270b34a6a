import numpy as np
import pytest
import scipy.special
import scipy.stats
from sklearn import metrics as reference
from sklearn.utils.class_weight import compute_class_weight

from nlm_jax import NlmError
from nlm_jax.config.run import TrainConfig
from nlm_jax.data.layouts.examples import Dataset, Example
from nlm_jax.evaluation import metrics
from nlm_jax.tasks.answer import answer_scores
from nlm_jax.tasks.classify import Classify, MultiLabel
from nlm_jax.tasks.regress import Regress

GENERATOR = np.random.default_rng(0)


def examples(labels):
    return [Example(("text",), label, "file.csv", line) for line, label in enumerate(labels, 1)]


@pytest.mark.parametrize("classes", [2, 5])
def test_class_metrics_match_scikit_learn(classes):
    true = GENERATOR.integers(0, classes, 300)
    logits = GENERATOR.normal(size=(300, classes)) + np.eye(classes)[true]
    guess = logits.argmax(-1)
    expected = {
        "accuracy": reference.accuracy_score(true, guess),
        "macro_f1": reference.f1_score(true, guess, average="macro"),
        "matthews": reference.matthews_corrcoef(true, guess),
        "loss": reference.log_loss(true, scipy.special.softmax(logits, -1)),
    } | ({"f1": reference.f1_score(true, guess)} if classes == 2 else {})
    assert Classify(tuple("abcde"[:classes])).scores(logits, true) == pytest.approx(expected)
    np.testing.assert_allclose(
        metrics.class_scores(metrics.confusion_matrix(true, guess, classes)),
        reference.precision_recall_fscore_support(true, guess),
    )


def test_score_metrics_match_scipy_with_ties():
    true = GENERATOR.integers(0, 5, 100).astype(np.float32)
    guess = true + GENERATOR.normal(size=100)
    assert Regress().scores(guess[:, None], true) == pytest.approx(
        {
            "rmse": reference.root_mean_squared_error(true, guess),
            "mae": reference.mean_absolute_error(true, guess),
            "pearson": scipy.stats.pearsonr(true, guess).statistic,
            "spearman": scipy.stats.spearmanr(true, guess).statistic,
            "loss": reference.mean_squared_error(true, guess),
        }
    )


def test_a_constant_guess_has_no_correlation():
    assert metrics.matthews(np.array([[3, 0], [2, 0]])) == 0
    assert metrics.spearman(np.ones(3), np.arange(3.0)) == 0


def test_class_weights_match_scikit_learn_or_the_users_table():
    labels = ["ham"] * 8 + ["spam"] * 2

    def weights(setting):
        task = Classify().from_examples("", examples(labels), TrainConfig(class_weights=setting))
        return task.weights(np.arange(2)).tolist()

    assert (
        weights("balanced")
        == compute_class_weight("balanced", classes=np.unique(labels), y=labels).tolist()
    )
    assert weights({"Spam": 3}) == [1, 3]
    with pytest.raises(NlmError, match="Did you mean spam"):
        weights({"span": 3})


@pytest.mark.parametrize(
    ("ours", "theirs", "targets"),
    [
        (("NEGATIVE", "POSITIVE"), ["1", "0"], [1, 0]),
        (("NEGATIVE", "POSITIVE"), ["positive"], [1]),
        (("1", "2", "3"), ["1", "2"], [0, 1]),
    ],
)
def test_a_files_labels_are_matched_by_name_or_number(ours, theirs, targets):
    assert adopted(ours, theirs, order_is_given=False) == targets


def adopted(ours, theirs, order_is_given):
    task, dataset = Classify(ours), Dataset("", examples=examples(theirs))
    return task.targets(task.adopt_labels(dataset, order_is_given)).tolist()


def test_numbers_are_places_only_among_words_in_a_given_order():
    words = ("high", "low", "medium")
    assert adopted(words, ["2", "0"], order_is_given=True) == [2, 0]
    for ours, theirs, given in [
        (words, "20", False),
        (words, "12", True),
        (tuple("123"), "10", True),
    ]:
        with pytest.raises(NlmError, match="training never saw the label"):
            adopted(ours, theirs, given)


def test_a_trained_head_is_continued_in_its_own_order_and_only_for_its_own_classes():
    task = Classify(("bad", "good"))
    assert task.continuing(("GOOD", "BAD")).labels == ("good", "bad")
    assert task.continuing(("ham", "spam")) is None
    assert task.continuing(("good", "bad", "neutral")) is None


def test_scores_of_several_labels_match_scikit_learn():
    generator = np.random.default_rng(0)
    outputs, targets = generator.normal(size=(50, 4)), generator.random((50, 4)) < 0.3
    losses = [
        reference.log_loss(t, 1 / (1 + np.exp(-o)))
        for t, o in zip(targets.T, outputs.T, strict=True)
    ]
    assert MultiLabel(tuple("abcd")).scores(outputs, targets) == pytest.approx(
        {
            "f1": reference.f1_score(targets, outputs > 0, average="micro"),
            "macro_f1": reference.f1_score(targets, outputs > 0, average="macro"),
            "accuracy": reference.accuracy_score(targets, outputs > 0),
            "loss": np.mean(losses),
        }
    )


def test_an_answer_is_scored_by_its_words_against_the_nearest_accepted_one():
    assert answer_scores("The Denver Broncos!", ["Carolina", "denver broncos"]) == (1, 1)
    assert answer_scores("in Santa Clara", ["Santa Clara, California", "x"]) == (2 / 3, 0)
