"""Rows that are held out, and the folds of cross-validation."""

from collections import Counter

import numpy as np

from nlm_jax.data.batching.order import ChainedOrder, FoldRun, Order
from nlm_jax.data.split import stratified_folds, stratified_split

LABELS = np.array(["common"] * 900 + ["rare"] * 100 + ["pair"] * 2 + ["lone"])


def test_the_split_keeps_class_shares_and_a_lone_example_trains():
    held_out = stratified_split(range(len(LABELS)), LABELS, 0.1)
    assert Counter(LABELS[held_out]) == {"common": 90, "rare": 10, "pair": 1}


def test_copies_of_a_text_stay_on_one_side():
    texts = np.arange(200) % 50
    held_out = stratified_split(texts, ["a"] * 200, 0.2)
    assert (held_out.sum(), set(texts[held_out]) & set(texts[~held_out])) == (40, set())
    folds = stratified_folds(texts, np.arange(200) % 3, 5)
    assert len(set(zip(texts, folds, strict=True))) == 50


def test_a_class_that_occurs_only_on_a_copied_text_stays_in_training():
    for copied in range(10):
        held_out = stratified_split([*range(10), copied], ["common"] * 10 + ["rare"], 0.5)
        assert (held_out[-1], held_out.sum()) == (False, 6)


def test_folds_share_out_each_class_and_have_like_sizes():
    folds = stratified_folds(range(len(LABELS)), LABELS, 5)
    assert np.bincount(folds[LABELS == "rare"]).tolist() == [20] * 5
    assert len(set(folds[LABELS == "pair"])) == 2
    assert np.ptp(np.bincount(folds)) == 1


def test_each_leg_of_a_chained_order_sees_only_its_own_examples():
    own = np.array([1, 4, 7, 9])
    order = ChainedOrder(
        [FoldRun(np.arange(10), Order(10, 2, 0), 5), FoldRun(own, Order(4, 2, 0), 2)]
    )
    seen = [sorted(np.concatenate(list(map(order.batch, steps)))) for steps in (range(5), (5, 6))]
    assert seen == [list(range(10)), own.tolist()]
