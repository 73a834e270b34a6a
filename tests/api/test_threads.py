"""One model, called from several threads at once."""

from concurrent.futures import ThreadPoolExecutor

import nlm_jax
from tests import helpers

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
