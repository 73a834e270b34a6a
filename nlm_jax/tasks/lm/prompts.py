"""The tokens that a trained language model is given: a text as it is, or a conversation."""

from typing import Any

from nlm_jax.config.run import DecodeConfig, RunConfig
from nlm_jax.decoding.generate import Tokens
from nlm_jax.errors import NlmError
from nlm_jax.hub import ModelSpec
from nlm_jax.inference.scoring import Scored


def prompt_tokens(spec: ModelSpec, text: str, config: RunConfig) -> Tokens:
    """Tokenise a text to continue, or lay it out as a message to reply to."""
    refuse_a_prefix(config)
    if chats(spec, config.decode):
        return spec.tokenizer.encode_bare([spec.tokenizer.chat(_messages(text, config.decode))])[0]
    return _plain_tokens(spec, text)


def scored_tokens(spec: ModelSpec, prompt: Any, continuation: str, config: RunConfig) -> Scored:
    """Tokenise the two as the one text that they make, where that keeps them apart."""
    refuse_a_prefix(config)
    tokenizer = spec.tokenizer
    before: Tokens = []
    if not isinstance(prompt, str):
        text = tokenizer.chat(prompt)
    elif asks_for_chat(config.decode):
        text = tokenizer.chat(_messages(prompt, config.decode))
    else:
        text = prompt
        before = tokenizer.frame[0] if text.strip() else _plain_tokens(spec, "")
    # A space at the prompt's end belongs to the next word's token.
    whole, *contexts = tokenizer.encode_bare([text + continuation, text, text.rstrip(" ")])
    if whole[: len(before)] == before:  # The start token is written out.
        before = []
    for context in contexts:
        if whole[: len(context)] == context:
            return Scored(prompt, before + context, whole[len(context) :])
    return Scored(prompt, before + contexts[0], tokenizer.encode_bare([continuation])[0])


def chats(spec: ModelSpec, config: DecodeConfig) -> bool:
    """Say whether a prompt is a message: as asked, or as the model was trained."""
    usually = spec.details.get("chat", spec.tokenizer.has_chat_template)
    return bool(usually or config.system) if config.chat is None else config.chat


def asks_for_chat(config: DecodeConfig) -> bool:
    """Say whether the settings alone make a prompt a message."""
    return bool(config.system) if config.chat is None else config.chat


def refuse_a_prefix(config: RunConfig) -> None:
    if config.data.prefix:
        raise NlmError("data.prefix is for translate, not lm.\nPut it in the prompt.")


def _plain_tokens(spec: ModelSpec, text: str) -> Tokens:
    tokenizer = spec.tokenizer
    start = tokenizer.frame[0]
    ids = tokenizer.encode(text)
    if ids[: 2 * len(start)] == 2 * start:  # A laid-out conversation has its own start token.
        ids = ids[len(start) :]
    # GPT-2's texts begin after the end of another. A model of one stream has seen no beginning.
    beginning = spec.end_ids[:1] if tokenizer.start_id in (None, tokenizer.end_id) else []
    return ids or beginning


def _messages(text: str, config: DecodeConfig) -> list[dict[str, str]]:
    turns = {"system": config.system, "user": text}
    return [{"role": role, "content": c} for role, c in turns.items() if c is not None]
