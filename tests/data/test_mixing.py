"""A mixture's order, beside a plain merge of its sources."""

import numpy as np
import pytest

from nlm_jax.data.batching.order import MixedOrder

DRAWS = np.random.default_rng(0)
SIZES = [DRAWS.integers(1, 9, 50), np.full(7, 64), DRAWS.integers(5, 200, 300)]
EVERY, SOURCE = np.concatenate(SIZES), np.repeat(range(3), [50, 7, 300])
SHARES = np.array([0.5, 0.3, 0.2])


def tokens(order, steps):
    examples = np.concatenate([order.batch(step) for step in steps])
    return np.bincount(SOURCE[examples], EVERY[examples], minlength=3)


@pytest.mark.parametrize("steps", [range(40), range(900), range(10**9, 10**9 + 300)])
def test_each_source_is_within_an_example_or_two_of_its_share(steps):
    found = tokens(MixedOrder(SIZES, [(0, SHARES)], 16, seed=0), steps)
    assert np.abs(found - SHARES * found.sum()).max() <= 2 * EVERY.max()


def test_batches_are_full_and_each_source_goes_through_whole_epochs_in_any_order_of_steps():
    order, other = (MixedOrder(SIZES, [(0, SHARES)], 16, seed=0) for _ in range(2))
    batches = [order.batch(step).tolist() for step in range(200)]
    assert batches == [other.batch(step).tolist() for step in range(199, -1, -1)][::-1]
    taken = np.array(batches).reshape(200 * 16)
    first, second = taken[SOURCE[taken] == 0][:100].reshape(2, 50).tolist()
    assert sorted(first) == sorted(second) == [*range(50)] and first != second
    assert order.tokens_in(200 * 16) == tokens(order, range(200)).tolist()


def test_equal_sources_take_turns():
    order = MixedOrder([np.full(5, 8)] * 3, [(0, np.full(3, 1 / 3))], 1, seed=0)
    assert [order.batch(step).item() // 5 for step in range(30)] == [0, 1, 2] * 10


def test_new_weights_go_on_from_each_sources_place():
    later = np.array([0, 0.1, 0.9])
    plain = MixedOrder(SIZES, [(0, SHARES)], 16, seed=0)
    staged = MixedOrder(SIZES, [(0, SHARES), (30, later)], 16, seed=0)
    assert tokens(staged, range(30)).tolist() == tokens(plain, range(30)).tolist()
    after = tokens(staged, range(30, 130))
    assert after / after.sum() == pytest.approx(later, abs=0.005)
    ours, usual = (np.concatenate([*map(o.batch, range(400))]) for o in (staged, plain))
    usual = usual[SOURCE[usual] == 2]
    assert ours[SOURCE[ours] == 2][: len(usual)].tolist() == usual.tolist()
