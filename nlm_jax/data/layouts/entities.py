"""Tags on words, and the entities that they mark, in any of the usual schemes."""

import re
from collections import Counter
from collections.abc import Sequence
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


def usual_spelling(tag: str) -> str:
    """Respell a tag: `o` and the digit 0 are O, and `b-PER` and `PER-B` are B-PER."""
    if tag == "0":
        return OUTSIDE
    if after := re.fullmatch(r"(.{2,})-([BIES])", tag):
        return f"{after[2]}-{after[1]}" if not PREFIXED.fullmatch(tag) else tag
    return tag[0].upper() + tag[1:] if re.fullmatch(r"o|[bieslu][-_].+", tag) else tag


def marks_entities(tag: str) -> bool:
    return (tag := usual_spelling(tag)) == OUTSIDE or bool(PREFIXED.fullmatch(tag))


def with_prefixes(counts: Counter[str]) -> dict[str, str]:
    """Spell each tag as a letter and a type. Where some have a prefix, leave out the others.

    Otherwise a run of one bare name is an entity. With no O either, bare names are like parts of
    speech, and each word is an entity of its own.
    """
    usual = {tag: usual_spelling(tag) for tag in counts}
    inside = [tag for tag in counts if usual[tag] != OUTSIDE]
    spelled = {tag: OUTSIDE for tag in counts if usual[tag] == OUTSIDE}
    are_bare = sum(counts[tag] if marks_entities(tag) else -counts[tag] for tag in inside) < 0
    if are_bare and not any(usual[tag].startswith(("B-", "I-")) for tag in inside):
        return spelled | {tag: f"{'I' if spelled else 'S'}-{tag}" for tag in inside}
    return spelled | {
        tag: f"{SAME_AS.get(usual[tag][0], usual[tag][0])}-{usual[tag][2:] or UNNAMED}"
        for tag in filter(marks_entities, inside)
    }


def entities_in(tags: Sequence[str]) -> list[Entity]:
    """Find the entities in tags. As in CoNLL's scorer, an I- that continues nothing begins one."""
    found: list[Entity] = []
    open_type = None
    for at, tag in enumerate(tags):
        letter, _, label = tag.partition("-")
        if letter in "IE" and label == open_type:
            found[-1] = found[-1]._replace(end=at + 1)
        elif tag != OUTSIDE:
            found.append(Entity(at, at + 1, label))
        open_type = label if letter in "BI" else None
    return found
