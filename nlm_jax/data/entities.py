"""Tags on words, and the entities that they mark, in any of the usual schemes."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

OUTSIDE = "O"
# IOB1, IOB2 and BIOES; BILOU and BMES, which spell the last in other letters.
PREFIXED = re.compile(r"([BIESLUM])[-_](.+)|([BIES])")
SAME_AS = {"L": "E", "U": "S", "M": "I"}
UNNAMED = "entity"  # the type where tags are bare letters: B, I and O


class Entity(NamedTuple):
    start: int
    end: int  # just past its last word, or character
    label: str


def is_scheme(tags: Collection[str]) -> bool:
    """Whether these tags say where entities begin, and are not names such as parts of speech."""
    return all(tag == OUTSIDE or PREFIXED.fullmatch(tag) for tag in tags)


def with_prefixes(tags: Collection[str]) -> dict[str, str]:
    """Each tag as a letter and a type. A run of one bare name is an entity if there is an O.

    Without an O, bare names are like parts of speech: each word is an entity of its own.
    """
    if not is_scheme(tags):
        letter = "I" if OUTSIDE in tags else "S"
        return {tag: tag if tag == OUTSIDE else f"{letter}-{tag}" for tag in tags}
    return {
        tag: f"{SAME_AS.get(tag[0], tag[0])}-{tag[2:] or UNNAMED}" if tag != OUTSIDE else tag
        for tag in tags
    }


def entities_in(tags: Sequence[str]) -> list[Entity]:
    """From tags with prefixes. As in CoNLL's scorer, an I- that continues nothing begins one."""
    found, open_type = list[Entity](), None
    for at, tag in enumerate(tags):
        letter, _, label = tag.partition("-")
        if letter in "IE" and label == open_type:
            found[-1] = found[-1]._replace(end=at + 1)
        elif tag != OUTSIDE:
            found.append(Entity(at, at + 1, label))
        open_type = label if letter in "BI" else None
    return found
