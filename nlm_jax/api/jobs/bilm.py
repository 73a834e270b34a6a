"""Training ELMo's forward and backward language models."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nlm_jax.api.jobs.job import Advice, Part
from nlm_jax.api.jobs.lm import LanguageModelJob
from nlm_jax.api.jobs.start import Begun, open_start
from nlm_jax.config.run import RunConfig
from nlm_jax.data.lines import tokenised_lines
from nlm_jax.data.token_cache import TokenFile
from nlm_jax.hub.blueprint import Blueprint


class BiLMJob(LanguageModelJob):
    def open(self, config: RunConfig, texts: Iterable[str], begun: Begun) -> Blueprint:
        return open_start(config, "encoder", texts, "both", begun)

    def tokenised(self, part: Part) -> TokenFile:
        return tokenised_lines(*part, self.start.tokenizer, framed=True)

    def advice(self, config: RunConfig) -> Advice:
        usual = super().advice(config)
        lr = (0.5 if self.start.is_trained else 2.0) / max(self.start.config.network.width, 256)
        return usual._replace(settings=usual.settings | {"optim.lr": lr})

    def save(self, path: Path, model: Any, task: Any) -> None:
        details = {"task": "bilm", "text": self.corpus.columns.text, "max_length": self.max_length}
        self.start.save(path, model, details)

    def samples(self, config: RunConfig, saved: Any) -> dict[str, Any]:
        return {}
