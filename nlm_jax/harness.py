"""A back end for EleutherAI's lm-evaluation-harness, which needs the extra `harness`.

`python -m nlm_jax.harness` is the harness's own command, with this back end as `--model nlm`.
"""

import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nlm_jax.api.model import Model, load
from nlm_jax.config.run import DecodeConfig
from nlm_jax.decoding.generate import Tokens
from nlm_jax.errors import NlmError
from nlm_jax.inference.scoring import Scored, likelihoods_and_misses
from nlm_jax.inference.text_generator import TextGenerator
from nlm_jax.tasks.next_token import most_positions

try:
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ImportError as error:
    raise NlmError(
        'lm-evaluation-harness is not installed.\nInstall the extra: pip install ".[harness]"'
    ) from error

NEW_TOKENS = 256  # as in the harness's other back ends


@register_model("nlm")
class HarnessModel(TemplateLM):
    """A decoder as the harness's `LM`, to pass to `lm_eval.simple_evaluate` as its `model`.

    `pretrained` is a `Model`, or whatever `load` takes. `max_length` is the most tokens that it
    reads, and a longer context loses its start. The library chooses its own batches and devices,
    so it ignores the harness's options for those.
    """

    def __init__(
        self,
        pretrained: Model | str | Path,
        max_length: int | None = None,
        precision: Any = "auto",
        batch_size: object = None,
        max_batch_size: object = None,
        device: object = None,
    ) -> None:
        super().__init__()
        if not isinstance(pretrained, Model):
            pretrained = load(pretrained, precision=precision)
        if pretrained.task != "lm":
            raise NlmError(f"The model's task is {pretrained.task}.\nGive the harness a decoder.")
        self._model = pretrained._for_inference(pretrained._config)
        self._tokenizer = pretrained.tokenizer
        self.max_length = int(max_length or most_positions(self._model))
        self._model.spec.check_length(self.max_length)

    @property
    def eot_token_id(self) -> int | None:
        """Return the token that ends a text."""
        return self._tokenizer.end_id

    @property
    def prefix_token_id(self) -> int:
        """Return the token that stands before a text which has no context."""
        for token in (self._tokenizer.start_id, self.eot_token_id):
            if token is not None:
                return token
        raise NlmError(
            "This model's tokenizer has no start or end token to put before a text.\n"
            "Use a task that gives each text a context."
        )

    @property
    def tokenizer_name(self) -> str:
        """Return the name under which the harness caches requests in a chat template."""
        return self._tokenizer.fingerprint()

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        """Lay out a conversation. Without the prompt, the model goes on with its last message."""
        text = self._tokenizer.chat(chat_history, reply=add_generation_prompt)
        if add_generation_prompt:
            return text
        before, last, _ = text.rpartition(chat_history[-1]["content"].strip())
        return before + last

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> Tokens:
        """Return a text's ids, after any start token that it does not have already."""
        (ids,) = self._tokenizer.encode_bare([string])
        before = [] if add_special_tokens is False else self._tokenizer.frame[0]
        return ids if ids[: len(before)] == before else before + ids

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, Tokens, Tokens]], **_: Any
    ) -> list[tuple[float, bool]]:
        examples = []
        for texts, context, continuation in requests:
            room = max(1, self.max_length + 1 - len(continuation))
            examples.append(Scored(texts, context[-room:], continuation))
        spec, module, mesh, _config = self._model
        sums, misses = likelihoods_and_misses(spec, module, mesh, examples, self.max_length)
        results = list(zip(sums.tolist(), (misses == 0).tolist(), strict=True))
        for (texts, *_tokens), result in zip(requests, results, strict=True):
            if texts is not None:
                self.cache_hook.add_partial("loglikelihood", texts, result)
        return results

    def loglikelihood_rolling(self, requests: Sequence[Instance], **_: Any) -> list[float]:
        """Return the log-probability of each whole text, in the harness's own windows."""
        owners, windows = [], []
        for number, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1):
                owners.append(number)
                context, continuation = make_disjoint_window(window)
                windows.append((None, context, continuation))
        sums = [0.0] * len(requests)
        for number, (score, _greedy) in zip(
            owners, self._loglikelihood_tokens(windows), strict=True
        ):
            sums[number] += score
        return sums

    def generate_until(self, requests: Sequence[Instance], **_: Any) -> list[str]:
        """Continue each context, and cut the new text at the first of its stop strings."""
        options = [normalize_gen_kwargs(request.args[1], NEW_TOKENS) for request in requests]
        groups = defaultdict[DecodeConfig, list[int]](list)
        for number, stated in enumerate(options):
            groups[self._decoding(stated)].append(number)
        generator = TextGenerator(self._model.spec, self._model.module, self.max_length)
        texts: dict[int, str] = {}
        for config, numbers in groups.items():
            # A model with too few positions for the new text slides along as it writes.
            room = max(0, self.max_length - (config.max_new_tokens or 0)) or self.max_length
            prompts = [
                self.tok_encode(requests[n].args[0]) or [self.prefix_token_id] for n in numbers
            ]
            new = generator.texts([prompt[-room:] for prompt in prompts], config)
            texts |= dict(zip(numbers, new, strict=True))
        return [
            postprocess_generated_text(texts[n], o["until"], None) for n, o in enumerate(options)
        ]

    def _decoding(self, stated: dict[str, Any]) -> DecodeConfig:
        """Turn a request's options into decoding settings, and refuse any that we lack."""
        names = {"max_gen_toks": "max_new_tokens", "num_beams": "beams"}
        names |= {name: name for name in ("temperature", "top_k", "top_p")}
        if unknown := sorted(stated.keys() - {*names, "until", "do_sample"}):
            raise NlmError(
                f"The task asks for {', '.join(unknown)}.\nLeave that out of its options."
            )
        fields = {ours: stated[theirs] for theirs, ours in names.items() if theirs in stated}
        if not stated["do_sample"]:
            fields |= {"temperature": 0.0, "top_k": None, "top_p": None}
        return replace(self._model.config.decode, **fields)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    try:
        cli_evaluate()
    except NlmError as error:
        sys.exit(f"Error: {error}")
