"""One model, called from several threads at once."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import nlm_jax
from tests import helpers
from tests.released import runs

TEXTS = [" ".join([text] * (1 + n % 12)) for n, (text, _) in enumerate(helpers.reviews(48))]


def in_eight_threads(function, arguments):
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(function, arguments))


def test_threads_that_cut_at_different_lengths_do_not_disturb_each_other(trained):
    tokenizer, examples = nlm_jax.load(trained).tokenizer, [(text,) for text in TEXTS]

    def ids(length):
        return tokenizer.encode_all(examples, length).ids.tolist()

    lengths = [8, 16, 32, 1000] * 20
    assert in_eight_threads(ids, lengths) == list(map(ids, lengths))


def test_eight_threads_give_the_predictions_of_one_on_texts_that_are_too_long(trained):
    model = nlm_jax.load(trained)
    parts = [TEXTS[start::4] for start in range(4)] * 8
    assert in_eight_threads(model, parts) == list(map(model, parts))


def test_eight_threads_give_the_vectors_of_one(trained):
    model = nlm_jax.load(trained)
    parts = [TEXTS[start::4] for start in range(4)] * 8
    found, expected = in_eight_threads(model.embed, parts), map(model.embed, parts)
    assert [matrix.tolist() for matrix in found] == [matrix.tolist() for matrix in expected]


@pytest.mark.parametrize("name", ["decoder", "encoder-decoder"])
def test_eight_threads_write_the_texts_of_one(name):
    model = nlm_jax.load(runs.HERE / "format-1" / name, settings={"mesh.data": 1})

    def write(seed):
        settings = {"decode.temperature": 1, "decode.seed": seed, "decode.max_new_tokens": 12}
        return model(runs.TEXTS, settings=settings)

    assert in_eight_threads(write, range(32)) == list(map(write, range(32)))
