"""Checking the texts that a Python program passes."""

from collections.abc import Iterable
from typing import Any

from nlm_jax.errors import NlmError, excerpt
from nlm_jax.in_memory import is_table


def refuse_table(texts: object) -> None:
    """Refuse a table or a dict, whose column names would otherwise pass for texts."""
    if is_table(texts):
        raise NlmError(
            f"A {type(texts).__name__} is given where texts are needed.\n"
            'Give one of its columns, as in table["text"].'
        )


def checked_texts(texts: Iterable[str]) -> list[str]:
    refuse_table(texts)
    found = list(texts) if isinstance(texts, Iterable) else [texts]
    for number, text in enumerate(found, start=1):
        if not isinstance(text, str):
            raise NlmError(f"Text {number} is {excerpt(repr(text))}, not a string.")
        if not text.isascii() and any("\ud800" <= character <= "\udfff" for character in text):
            raise NlmError(f"Text {number}, {excerpt(text)}, is not valid Unicode.\nUse UTF-8.")
    return found


def paired(texts: Iterable[str], pair: Any) -> list[tuple[str, ...]]:
    """Make an example of each text: alone, with the one `pair`, or with its own."""
    first = checked_texts(texts)
    if pair is None:
        return [(text,) for text in first]
    second = checked_texts([pair] * len(first) if isinstance(pair, str) else pair)
    if len(first) != len(second):
        raise NlmError(
            f"There are {len(first)} texts and {len(second)} pairs.\n"
            "Give one pair for all the texts, or one for each."
        )
    return list(zip(first, second, strict=True))


def prompted(prompts: Any, continuations: Any) -> tuple[list[tuple[Any, str]], bool]:
    """Return each prompt with its continuation, and whether just one of each was given."""

    def is_chat(prompt: Any) -> bool:
        return isinstance(prompt, list | tuple) and is_table(prompt) and "role" in prompt[0]

    one_prompt = isinstance(prompts, str) or is_chat(prompts)
    one_text = isinstance(continuations, str)
    refuse_table(None if one_prompt else prompts)
    first = [prompts] if one_prompt or not isinstance(prompts, Iterable) else list(prompts)
    checked_texts("" if is_chat(prompt) else prompt for prompt in first)
    second = checked_texts([continuations] * len(first) if one_text else continuations)
    if one_prompt:
        first *= len(second)
    if len(first) != len(second):
        raise NlmError(
            f"There are {len(first)} prompts and {len(second)} continuations.\n"
            "Give one continuation for each prompt."
        )
    return list(zip(first, second, strict=True)), one_prompt and one_text


def with_choices(texts: Iterable[str], choices: Any) -> list[tuple[str, ...]]:
    """Return each prompt, followed by the choices of them all, or by its own."""
    prompts = checked_texts(texts)
    refuse_table(choices)
    lists = [choices] if isinstance(choices, str) else list(() if choices is None else choices)
    if all(isinstance(choice, str) for choice in lists):
        lists = [lists] * len(prompts)
    if len(lists) != len(prompts) or any(isinstance(some, str) for some in lists):
        raise NlmError("Give one list of choices for all the texts, or a list for each.")
    return [(prompt, *checked_texts(some)) for prompt, some in zip(prompts, lists, strict=True)]
