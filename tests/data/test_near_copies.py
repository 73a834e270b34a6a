"""Texts that quote each other share a group, and texts that only share boilerplate do not."""

import random
import string

import numpy as np
import pytest

from nlm_jax.data.languages import foreign_language
from nlm_jax.data.split import grouped
from tests import helpers

FOOTER = "\n\nKind regards. This message is confidential, and is meant only for its addressee."
QUOTES = [
    "{}",
    "Re: {}",
    "Fwd: [ticket {number}] {}",
    "Any news on this?\n\nOn 3 May, support wrote:\n> {}",
    "{}" + FOOTER,
]


@pytest.mark.parametrize(
    "letters", [string.ascii_lowercase, "абвгдежзиклмнопрст", "天地人山水火木金土日月"]
)
@pytest.mark.parametrize("seed", range(3))
def test_each_thread_is_one_group_of_its_own(seed, letters):
    draws = random.Random(seed)
    words = ["".join(draws.choices(letters, k=draws.randint(3, 8))) for _ in range(2000)]
    tickets = [" ".join(draws.choices(words, k=draws.randint(6, 30))) for _ in range(60)]
    texts = [form.format(t, number=draws.randrange(10**5)) for t in tickets for form in QUOTES]
    assert grouped(texts, texts) == np.arange(0, 300, 5).repeat(5).tolist()


def test_named_groups_and_copies_are_joined_and_a_row_with_no_name_is_alone():
    assert grouped([*"abcade"], names=["x", "x", "", "y", "y", ""]) == [0, 0, 2, 0, 0, 5]


def test_a_chain_of_similar_texts_never_takes_more_than_a_fold():
    words = [f"w{number}x{number**2}" for number in range(140)]
    texts = [" ".join(words[start : start + 40]) for start in range(100)]
    assert 1 < np.bincount(grouped(texts, texts)).max() <= 20


@pytest.mark.parametrize(
    ("texts", "language"),
    [
        ([text for text, _ in helpers.reviews(50)], None),
        (["thanks😡", "great😍", "my card is blocked", "refund pls", "login broken again"], None),
        (["Mir wurde der Betrag zweimal abgebucht", "Die App stürzt beim Start ab"], "de"),
        (["我被重复扣款了", "应用程序启动时崩溃"], "zh"),
        (["ฉันถูกเรียกเก็บเงินสองครั้ง", "แอปค้างตอนเปิด"], "th"),
        (["Me han cobrado dos veces este mes", "The app crashes whenever I open it"] * 5, "es"),
    ],
)
def test_a_file_is_told_from_english_in_any_script(texts, language):
    assert foreign_language(texts) == language
