"""What tokenizer_config.json changes in each of Transformers' tokenizer classes.

Those classes rebuild some steps from that file, whatever tokenizer.json says of them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

Config = dict[str, Any]
GENERIC = "PreTrainedTokenizerFast"
WITH_TYPES = ["input_ids", "token_type_ids", "attention_mask"]
WITHOUT_TYPES = ["input_ids", "attention_mask"]
# The pattern that Qwen's vocabulary was learned with. Unlike GPT-2's, it keeps each digit apart.
QWENS_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class TokenizerClass(NamedTuple):
    defaults: Config
    follow: Callable[[Tokenizer, Config], None] = lambda backend, config: None
    frame: tuple[str, ...] = ()  # the names of the tokens that go around a text
    marks_pairs: bool = False  # by token types, as BERT's does, and not by a doubled separator


def token_named(config: Config, name: str) -> str | None:
    """Return the text of a special token, such as `eos_token`."""
    token = config.get(name)
    return token["content"] if isinstance(token, dict) else token


def named_tokens(config: Config) -> Config:
    """Return the fields that name special tokens, each as a text or an object."""
    return {k: v for k, v in config.items() if k.endswith("_token") and isinstance(v, str | dict)}


def _bert(backend: Tokenizer, config: Config) -> None:
    if isinstance(normalizer := backend.normalizer, normalizers.BertNormalizer):
        normalizer.lowercase = config.get("do_lower_case", True)
        normalizer.strip_accents = config.get("strip_accents")
        normalizer.handle_chinese_chars = config.get("tokenize_chinese_chars", True)


def _byte_level(backend: Tokenizer, config: Config) -> None:
    for step in steps_of(backend.pre_tokenizer, pre_tokenizers.ByteLevel):
        step.add_prefix_space = bool(config.get("add_prefix_space"))


def _neox(backend: Tokenizer, config: Config) -> None:
    backend.normalizer = normalizers.NFC()
    _byte_level(backend, config)


def _xlm_roberta(backend: Tokenizer, config: Config) -> None:
    for step in steps_of(backend.pre_tokenizer, pre_tokenizers.Metaspace):
        step.prepend_scheme = "always" if config.get("add_prefix_space", True) else "never"


def _llama(backend: Tokenizer, config: Config) -> None:
    if isinstance(backend.decoder, decoders.ByteLevel):  # Llama 3's, under the older class's name
        return
    has_prefix = config.get("add_prefix_space") is not False
    scheme = "never" if not has_prefix else "always" if config.get("legacy") else "first"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    if has_prefix:
        steps.append(decoders.Strip(" ", left=1))
    backend.decoder = decoders.Sequence(steps)


def _qwen(backend: Tokenizer, config: Config) -> None:
    if not isinstance(backend.model, models.BPE):
        return
    in_bytes = pre_tokenizers.ByteLevel(bool(config.get("add_prefix_space")), use_regex=False)
    words = pre_tokenizers.Split(Regex(QWENS_WORDS), "isolated")
    backend.normalizer = normalizers.NFC()
    backend.decoder = decoders.ByteLevel()
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, in_bytes])


def _deberta(backend: Tokenizer, config: Config) -> None:
    end = normalizers.Strip(left=False, right=True)
    if tables := steps_of(backend.normalizer, normalizers.Precompiled):
        cleaning = [tables[0], end, normalizers.Replace(Regex(" {2,}"), " ")]
    else:
        cleaning = [normalizers.Replace(Regex(r"\s{2,}|[\n\r\t]"), " "), normalizers.NFC(), end]
    lower = [normalizers.Lowercase()] if config.get("do_lower_case") else []
    backend.normalizer = normalizers.Sequence([*lower, *cleaning])
    marks = [pre_tokenizers.Punctuation("isolated")] if config.get("split_by_punct") else []
    scheme = "always" if config.get("add_prefix_space", True) else "first"
    spaces = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*marks, spaces])


def steps_of(stage: Any, kind: type = object) -> list[Any]:
    """Return a stage's steps of this kind. The library loses those of a sequence within another."""
    is_sequence = isinstance(stage, pre_tokenizers.Sequence | normalizers.Sequence)
    steps: Any = stage if is_sequence else [stage]
    return [step for step in steps if step is not None and isinstance(step, kind)]


def _tokens(**tokens: str) -> Config:
    return {f"{name}_token": token for name, token in tokens.items()}


_OF_BERT = _tokens(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_OF_LLAMA = _tokens(unk="<unk>", bos="<s>", eos="</s>")
_OF_ROBERTA = _OF_LLAMA | _tokens(sep="</s>", cls="<s>", pad="<pad>", mask="<mask>")
_BERT = TokenizerClass(_OF_BERT | {"model_input_names": WITH_TYPES}, _bert, ("cls", "sep"), True)
CLASSES = {
    **dict.fromkeys(("Bert", "Electra", "MobileBert", "SqueezeBert", "ConvBert"), _BERT),
    "DistilBert": _BERT._replace(defaults=_OF_BERT),
    "DebertaV2": _BERT._replace(
        defaults=_BERT.defaults | _tokens(bos="[CLS]", eos="[SEP]"), follow=_deberta
    ),
    "MPNet": TokenizerClass(_OF_ROBERTA | _tokens(unk="[UNK]"), _bert, ("cls", "sep")),
    **dict.fromkeys(("Roberta", "Bart"), TokenizerClass(_OF_ROBERTA, _byte_level, ("cls", "sep"))),
    **dict.fromkeys(
        ("XLMRoberta", "Camembert"), TokenizerClass(_OF_ROBERTA, _xlm_roberta, ("bos", "eos"))
    ),
    "Qwen2": TokenizerClass(
        _tokens(**dict.fromkeys(("unk", "eos", "pad"), "<|endoftext|>")), _qwen
    ),
    "Gemma": TokenizerClass(
        _tokens(unk="<unk>", bos="<bos>", eos="<eos>", pad="<pad>", mask="<mask>")
    ),
    "GPT2": TokenizerClass(dict.fromkeys(_OF_LLAMA, "<|endoftext|>"), _byte_level),
    "GPTNeoX": TokenizerClass(
        dict.fromkeys(_OF_LLAMA, "<|endoftext|>") | _tokens(pad="<|padding|>"), _neox
    ),
    "Llama": TokenizerClass(_OF_LLAMA, _llama),
    **dict.fromkeys(
        ("T5", "Marian"),
        TokenizerClass(_tokens(unk="<unk>", eos="</s>", pad="<pad>"), frame=("eos",)),
    ),
    **dict.fromkeys(("PreTrained", "TokenizersBackend"), TokenizerClass({})),
}
BY_MODEL_TYPE = {"bert": "Bert", "distilbert": "Bert", "roberta": "Roberta", "gpt2": "GPT2"}
BY_MODEL_TYPE |= {"xlm-roberta": "XLMRoberta", "t5": "T5", "camembert": "Camembert"}
BY_MODEL_TYPE |= {"electra": "Bert", "mpnet": "MPNet", "deberta-v2": "DebertaV2", "bart": "Roberta"}
BY_MODEL_TYPE |= {"marian": "Marian", "gemma3_text": "Gemma", "gpt_neox": "GPTNeoX", "mt5": "T5"}
BY_MODEL_TYPE |= dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), "Qwen2")
# Transformers takes these classes for these types of model, whatever the folder names.
ALWAYS = dict.fromkeys(("modernbert", "olmo2", "phi3", "mixtral"), GENERIC)
ALWAYS["qwen2"] = "Qwen2Tokenizer"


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
    elif kind.marks_pairs:
        backend.post_processor = processors.BertProcessing(end, start)
    else:
        prefix = bool(config.get("add_prefix_space"))
        backend.post_processor = processors.RobertaProcessing(end, start, add_prefix_space=prefix)


def template(before: list[Any], after: list[Any]) -> processors.TemplateProcessing:
    """Build the step that puts tokens around a text. Each token is its text and its id."""
    opening, closing = ([token for token, _ in tokens] for tokens in (before, after))
    return processors.TemplateProcessing(
        single=[*opening, "$A", *closing],
        pair=[*opening, "$A", *closing, *(f"{part}:1" for part in ("$B", *closing))],
        special_tokens=list(dict(before + after).items()),
    )
