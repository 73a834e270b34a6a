"""Byte-pair encoding as the lecture gives it (after Sennrich et al. 2016).

Begin with single characters. Then, again and again, make the commonest pair of neighbours a token.
"""

import heapq
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

Pair = tuple[str, str]
WORD = r" ?[^ \t\n]+|[ \t\n]"  # a space belongs to the word after it
NOWHERE = -1


class Merge(NamedTuple):
    left: str
    right: str
    times: int  # that the pair occurred, when it was merged

    @property
    def token(self) -> str:
        return self.left + self.right


def learn_merges(texts: Iterable[str], *, cross_spaces: bool = False) -> Iterator[Merge]:
    """Yield the merges of byte-pair encoding in order, until no pair occurs twice.

    Each merge has its `left` and `right` parts, the new `token`, and the number of `times` that the
    pair occurred. A tie goes to the pair that occurs first. With `cross_spaces`, a token may span
    several words.
    """
    texts = [texts] if isinstance(texts, str) else texts
    words = texts if cross_spaces else (word for text in texts for word in re.findall(WORD, text))
    corpus = _Corpus(Counter(words))
    queue = [corpus.rank(pair) for pair in corpus.counts]
    heapq.heapify(queue)
    while queue:
        queued = heapq.heappop(queue)
        pair = queued[-1]
        if corpus.counts[pair] < 2:
            continue
        if queued != corpus.rank(pair):  # other merges have used some of it up since
            heapq.heappush(queue, corpus.rank(pair))
            continue
        yield Merge(*pair, corpus.counts[pair])
        for new in corpus.merge(pair):
            heapq.heappush(queue, corpus.rank(new))


def merged(text: str, merges: Iterable[Merge], *, cross_spaces: bool = False) -> list[str]:
    """Return the tokens of a text, after these merges in turn."""
    words = [list(word) for word in ([text] if cross_spaces else re.findall(WORD, text))]
    for merge, tokens in itertools.product(merges, words):
        for at, _ in enumerate(tokens):
            if tokens[at : at + 2] == [merge.left, merge.right]:
                tokens[at : at + 2] = [merge.token]
    return [token for tokens in words for token in tokens]


class _Corpus:
    """Each distinct word is a linked list of tokens, so a merge costs only by its occurrences."""

    def __init__(self, words: Mapping[str, int]) -> None:
        self.tokens: list[str] = []
        self.weights: list[int] = []  # how often the token's word occurs
        self.before: list[int] = []
        self.after: list[int] = []
        for word, count in words.items():
            start, end = len(self.tokens), len(self.tokens) + len(word)
            self.tokens += word
            self.weights += [count] * len(word)
            self.before += [at - 1 if at > start else NOWHERE for at in range(start, end)]
            self.after += [at + 1 if at + 1 < end else NOWHERE for at in range(start, end)]
        self.counts: Counter[Pair] = Counter()
        self.places: dict[Pair, set[int]] = defaultdict(set)
        for at in range(len(self.tokens)):
            self._count(at)

    def rank(self, pair: Pair) -> tuple[int, int, Pair]:
        """Return a key that is least for the commonest pair, and among those for the earliest."""
        return -self.counts[pair], min(self.places[pair]), pair

    def merge(self, pair: Pair) -> set[Pair]:
        """Join the pair wherever it is, and return the pairs that this makes."""
        made = set()
        for at in sorted(self.places[pair]):
            if at not in self.places[pair]:  # in "aaa", the first merge takes the middle letter
                continue
            before, second = self.before[at], self.after[at]
            for old in (before, at, second):
                self._uncount(old)
            self.tokens[at] += self.tokens[second]
            self.after[at] = after = self.after[second]
            if after != NOWHERE:
                self.before[after] = at
            made |= {self._count(before), self._count(at)}
        return {new for new in made if new and self.counts[new]}

    def _pair_at(self, at: int) -> Pair | None:
        if at == NOWHERE or self.after[at] == NOWHERE:
            return None
        return self.tokens[at], self.tokens[self.after[at]]

    def _count(self, at: int) -> Pair | None:
        if pair := self._pair_at(at):
            self.counts[pair] += self.weights[at]
            self.places[pair].add(at)
        return pair

    def _uncount(self, at: int) -> None:
        if pair := self._pair_at(at):
            self.counts[pair] -= self.weights[at]
            self.places[pair].remove(at)
