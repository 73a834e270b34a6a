"""BLEU in scripts with and without spaces."""

import pytest

from nlm_jax.tasks.translate import metrics


@pytest.mark.parametrize(
    ("reference", "tokenize"),
    [
        ("我们明天去图书馆。", "zh"),
        ("请打开 Python 的文档。", "zh"),
        ("明日は図書館に行きます。", "char"),
        ("พรุ่งนี้เราจะไปห้องสมุด", "char"),
        ("우리는 내일 아침에 도서관에 갑니다.", "13a"),
        ("Tomorrow we are going to the library in 北京.", "13a"),
    ],
)
def test_an_exact_translation_scores_100(reference, tokenize):
    scores = metrics([reference], [reference], lowercase=False)
    assert scores["bleu"] == pytest.approx(100)
    assert f"tok:{tokenize}|" in scores["bleu_signature"]


def test_a_tokenizer_that_is_asked_for_is_used():
    texts = ["我们明天去图书馆。"]
    assert metrics(texts, texts, lowercase=False, tokenize="13a")["bleu"] == 0
