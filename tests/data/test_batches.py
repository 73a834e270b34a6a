from collections import Counter

import numpy as np
import pytest

from nlm_jax.data.batching.batches import MOST_SHAPES, BatchPlan, Capacity, inference_batches
from nlm_jax.data.batching.order import EvenOrder, Order
from nlm_jax.data.batching.packing import EMPTY

GENERATOR = np.random.default_rng(0)
LENGTHS = {
    "skewed": 3 + GENERATOR.geometric(0.1, 3000),
    "equal": np.full(3000, 33),
    "one outlier": np.append(GENERATOR.integers(3, 20, 2999), 512),
    "long": GENERATOR.integers(200, 513, 500),
}


def flops(shape):
    return 1e9 * shape.rows * shape.length


def row_totals(lengths, placement):
    return np.where(placement == EMPTY, 0, lengths[placement]).sum(axis=1)


def test_each_epoch_is_a_new_shuffle_of_every_example():
    order = Order(examples=10, batch_size=4, seed=3)
    first, second = (np.concatenate([order.batch(s) for s in range(a, a + 3)]) for a in (0, 3))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first.tolist() != second.tolist()
    assert Order(10, 4, seed=3).batch(4).tolist() == second[4:8].tolist()
    assert Order(10, 4, seed=4).batch(0).tolist() != first[:4].tolist()


def test_even_batches_hold_each_example_once_an_epoch_and_like_numbers_of_tokens():
    lengths = LENGTHS["skewed"]
    order = EvenOrder(lengths, 32, seed=0)
    first, second = ([order.batch(94 * epoch + step) for step in range(94)] for epoch in (0, 1))
    assert sorted(np.concatenate(first)) == sorted(np.concatenate(second)) == list(range(3000))
    assert list(map(len, first)) == [32] * 93 + [24]
    assert not {*map(frozenset, first)} & {*map(frozenset, second)}
    totals = [lengths[batch].sum() for batch in first[:-1]]
    assert np.std(totals) < 0.02 * np.mean(totals)  # a plain shuffle gives 0.13
    assert abs(np.corrcoef(range(93), [lengths[batch].max() for batch in first[:-1]])[0, 1]) < 0.3
    assert EvenOrder(lengths, 32, seed=0).batch(100).tolist() == second[6].tolist()


@pytest.mark.parametrize("kind", LENGTHS)
@pytest.mark.parametrize("multiple", [1, 4])
def test_a_packed_batch_holds_exactly_its_examples_in_one_of_a_few_shapes(kind, multiple):
    lengths = LENGTHS[kind]
    order = Order(len(lengths), 32, seed=0)
    plan, shapes = BatchPlan(lengths, order, 300, multiple, flops), set()
    for step in range(300):
        placement, shape = plan.placement(order.batch(step))
        assert sorted(placement[placement != EMPTY]) == sorted(order.batch(step))
        assert row_totals(lengths, placement).max() <= shape.length
        assert shape.rows % multiple == 0
        shapes.add(shape)
    assert len(shapes) <= MOST_SHAPES + 1


@pytest.mark.parametrize("kind", LENGTHS)
def test_packed_batches_are_mostly_real_tokens(kind):
    lengths = LENGTHS[kind]
    order = Order(len(lengths), 32, seed=0)
    plan = BatchPlan(lengths, order, 1000, 1, flops)
    shapes = [plan.placement(order.batch(step))[1] for step in range(order.steps_per_epoch)]
    assert lengths.sum() > 0.85 * sum(shape.rows * shape.length for shape in shapes)


def test_a_batch_that_fits_no_planned_shape_gets_a_larger_one():
    lengths = np.full(64, 10)
    plan = BatchPlan(lengths, Order(64, 32, seed=0), 2, 1, flops)
    lengths[:] = 100
    placement, shape = plan.placement(np.arange(32))
    assert (placement != EMPTY).sum() == 32
    assert row_totals(lengths, placement).max() <= shape.length


@pytest.mark.parametrize("kind", LENGTHS)
@pytest.mark.parametrize(("count", "multiple"), [(1, 1), (1, 8), (500, 1), (500, 3)])
def test_inference_covers_each_example_once_in_one_shape(kind, count, multiple):
    lengths = LENGTHS[kind][-count:]
    batches = list(inference_batches(lengths, Capacity(multiple)))
    placed = np.concatenate([placement for placement, _ in batches])
    assert sorted(placed[placed != EMPTY]) == list(range(count))
    (((rows, _), length),) = {(placement.shape, length) for placement, length in batches}
    assert rows % multiple == 0
    assert row_totals(lengths, placed).max() <= length


@pytest.mark.parametrize("multiple", [1, 3])
def test_many_short_texts_get_short_rows_whatever_the_longest(multiple):
    lengths = np.append(np.tile(LENGTHS["skewed"], 4), LENGTHS["long"][:5])
    batches = list(inference_batches(lengths, Capacity(multiple)))
    placed = np.concatenate([placement[placement != EMPTY] for placement, _ in batches])
    assert sorted(placed) == list(range(len(lengths)))
    tokens = Counter()
    for placement, length in batches:
        assert len(placement) % multiple == 0
        assert row_totals(lengths, placement).max() <= length
        tokens[length] += len(placement) * length
    assert tokens.keys() == {64, 512}
    assert 0.85 * lengths.sum() < tokens[64] < 1.1 * lengths.sum()
