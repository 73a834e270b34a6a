"""What tokenizer_config.json changes in each of Transformers' tokenizer classes.

Those classes rebuild some steps from that file, whatever tokenizer.json says of them.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers, processors

Config = dict[str, Any]
GENERIC = "PreTrainedTokenizerFast"
WITH_TYPES = ["input_ids", "token_type_ids", "attention_mask"]


class TokenizerClass(NamedTuple):
    defaults: Config
    follow: Callable[[Tokenizer, Config], None] = lambda backend, config: None
    frame: tuple[str, ...] = ()  # the names of the tokens that go around a text


def token_named(config: Config, name: str) -> str | None:
    """The text of a special token, such as `eos_token`."""
    token = config.get(name)
    return token["content"] if isinstance(token, dict) else token


def _bert(backend: Tokenizer, config: Config) -> None:
    if isinstance(normalizer := backend.normalizer, normalizers.BertNormalizer):
        normalizer.lowercase = config.get("do_lower_case", True)
        normalizer.strip_accents = config.get("strip_accents")
        normalizer.handle_chinese_chars = config.get("tokenize_chinese_chars", True)


def _byte_level(backend: Tokenizer, config: Config) -> None:
    for step in _steps(backend.pre_tokenizer, pre_tokenizers.ByteLevel):
        step.add_prefix_space = bool(config.get("add_prefix_space"))


def _xlm_roberta(backend: Tokenizer, config: Config) -> None:
    for step in _steps(backend.pre_tokenizer, pre_tokenizers.Metaspace):
        step.prepend_scheme = "always" if config.get("add_prefix_space", True) else "never"


def _llama(backend: Tokenizer, config: Config) -> None:
    if isinstance(backend.decoder, decoders.ByteLevel):  # Llama 3's, under the older class's name
        return
    has_prefix = config.get("add_prefix_space") is not False
    scheme = "never" if not has_prefix else "always" if config.get("legacy") else "first"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * has_prefix)


def _steps(pre_tokenizer: Any, kind: type) -> Iterator[Any]:
    is_sequence = isinstance(pre_tokenizer, pre_tokenizers.Sequence)
    steps = pre_tokenizer if is_sequence else [pre_tokenizer]
    return (step for step in steps if isinstance(step, kind))


def _tokens(**tokens: str) -> Config:
    return {f"{name}_token": token for name, token in tokens.items()}


_OF_BERT = _tokens(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_OF_LLAMA = _tokens(unk="<unk>", bos="<s>", eos="</s>")
_OF_ROBERTA = _OF_LLAMA | _tokens(sep="</s>", cls="<s>", pad="<pad>", mask="<mask>")
_BERT = TokenizerClass(_OF_BERT | {"model_input_names": WITH_TYPES}, _bert, ("cls", "sep"))
CLASSES = {
    **dict.fromkeys(("Bert", "Electra", "MobileBert", "SqueezeBert", "ConvBert"), _BERT),
    "DistilBert": _BERT._replace(defaults=_OF_BERT),
    "Roberta": TokenizerClass(_OF_ROBERTA, _byte_level, ("cls", "sep")),
    "XLMRoberta": TokenizerClass(_OF_ROBERTA, _xlm_roberta, ("bos", "eos")),
    "GPT2": TokenizerClass(dict.fromkeys(_OF_LLAMA, "<|endoftext|>"), _byte_level),
    "Llama": TokenizerClass(_OF_LLAMA, _llama),
    "T5": TokenizerClass(_tokens(unk="<unk>", eos="</s>", pad="<pad>"), frame=("eos",)),
    **dict.fromkeys(("PreTrained", "TokenizersBackend"), TokenizerClass({})),
}
BY_MODEL_TYPE = {"bert": "Bert", "distilbert": "Bert", "roberta": "Roberta", "gpt2": "GPT2"}
BY_MODEL_TYPE |= {"xlm-roberta": "XLMRoberta", "t5": "T5"}


def class_of(config: Config) -> TokenizerClass | None:
    name = str(config.get("tokenizer_class") or GENERIC)
    return CLASSES.get(name.removesuffix("Fast").removesuffix("Tokenizer"))


def follow_class(backend: Tokenizer, config: Config) -> None:
    kind = class_of(config) or TokenizerClass({})
    kind.follow(backend, config)
    tokens = [token_named(config, f"{name}_token") or "" for name in kind.frame]
    ids: list[Any] = [backend.token_to_id(token) for token in tokens]
    if not ids or None in ids or backend.encode("").ids == ids:
        return
    start, end = (tokens[0], ids[0]), (tokens[-1], ids[-1])
    if len(ids) == 1:
        backend.post_processor = template([], [end])
    elif kind.follow is _bert:
        backend.post_processor = processors.BertProcessing(end, start)
    else:
        prefix = bool(config.get("add_prefix_space"))
        backend.post_processor = processors.RobertaProcessing(end, start, add_prefix_space=prefix)


def template(before: list[Any], after: list[Any]) -> processors.TemplateProcessing:
    """Each token is its text and its id."""
    opening, closing = ([token for token, _ in tokens] for tokens in (before, after))
    return processors.TemplateProcessing(
        single=[*opening, "$A", *closing],
        pair=[*opening, "$A", *closing, *(f"{part}:1" for part in ("$B", *closing))],
        special_tokens=list(dict(before + after).items()),
    )
