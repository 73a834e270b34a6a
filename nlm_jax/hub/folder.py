"""A model folder: a blueprint with its weights, which are read when a module is built."""

import dataclasses
import hashlib
import json
import shutil
import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np

from nlm_jax import console
from nlm_jax.data.layouts.columns import Columns
from nlm_jax.errors import NlmError, Unavailable, listing
from nlm_jax.files import FORMAT_VERSION, read_json, user_path
from nlm_jax.hub import generation, migration, pooling_layer
from nlm_jax.hub.architectures.heads import HEADS
from nlm_jax.hub.blueprint import Blueprint
from nlm_jax.hub.downloads import may_lack
from nlm_jax.hub.fetch import adapter_in, details_in, find_config, find_model
from nlm_jax.hub.generation import GENERATION
from nlm_jax.hub.model_config import TIED, FolderConfig
from nlm_jax.hub.sentence_settings import (
    SentenceSettings,
    copy_sentence_settings,
    read_sentence_settings,
)
from nlm_jax.hub.weights import Weights
from nlm_jax.parameters import Parameters
from nlm_jax.runtime.sharding import put
from nlm_jax.tokenizers import Tokenizer


class ModelFolder(Blueprint):
    is_trained = True
    _extras: Path | None = None  # a copy of its sentence-transformers files

    def __init__(
        self,
        name: str,
        replacements: Mapping[str, type] | None = None,
        revision: str | None = None,
        begun_in: int = FORMAT_VERSION,
        under_a_head: bool = False,
    ) -> None:
        """A run that resumes gives the hub's `revision` and the format that it began with."""
        source = f"{name.partition('@')[0]}@{revision}" if revision else name
        self.path, self._begun_in = find_model(source, begun_in), begun_in
        config, details = find_config(str(self.path), begun_in, under_a_head), details_in(self.path)
        self.adapter = adapter_in(self.path, begun_in)
        needed = ["tokenizer_config.json", *[GENERATION] * (config.family != "encoder")]
        is_by_name = not (self.adapter or user_path(name).is_dir())
        if unfetched := [file for file in needed if is_by_name and may_lack(self.path, file)]:
            raise Unavailable(
                f"The hub cannot be reached, and the cache may lack {name}'s {unfetched[0]}.\n"
                "Run this once with the network."
            )
        is_old = min(begun_in, details.get("format_version", begun_in)) == 1
        if config.unknown_keys:
            console.warn(f"{name}: config.json has unknown fields: {listing(config.unknown_keys)}.")
        replacements = replacements or {}
        for part, stored in config.replaced.items():
            if part not in replacements or replacements[part].__name__ != stored:
                raise NlmError(
                    f"{name} was trained with the {part} {stored}, whose code is not stored.\n"
                    f"In Python, pass that class as {part}={stored}."
                )
        config.use_classes(replacements)
        if self.path.parent.name == "snapshots" and not user_path(name).is_dir():
            revision = self.path.name
        of_weights = of_tokenizer = self.path
        if self.adapter and not (self.path / "config.json").exists():
            of_weights = self._base(name, config, details)
            has_tokenizer = (self.path / "tokenizer_config.json").exists()
            of_tokenizer = self.path if has_tokenizer else of_weights
            self.path = self.path if details else of_weights  # which has the other files
        self.weights = Weights(of_weights, config, self.adapter)
        is_marked = config.values.get(pooling_layer.KEY) and config.can_pool_by_mean
        if is_marked and self.weights.ends_in_pooling_layer():
            config.take_last_block_as_pooling()
        super().__init__(
            name, config, (migration.tokenizer if is_old else Tokenizer.load)(of_tokenizer)
        )
        self.details, self.new_layers, self.revision = details, list[str](), revision
        if config.family != "encoder":
            self._read_generation(is_old)
        elif under_a_head and config.task is None and getattr(config.network, "causal", False):
            self._name_a_padding_token()
        self._follow_the_weights(is_old)

    def _name_a_padding_token(self) -> None:
        """Without one, Transformers cannot find the last token of each row in a batch."""
        known = self.config.values.get("pad_token_id"), self.tokenizer.padding_id, *self.end_ids
        if (padding := next((index for index in known if index is not None), None)) is not None:
            self.config.values["pad_token_id"] = padding
            self.tokenizer = self.tokenizer.with_padding(padding)

    def _base(self, name: str, config: FolderConfig, details: dict[str, Any]) -> Path:
        """Find an adapter's base, and take what is about that out of the details."""
        assert self.adapter
        folder, trained_on = find_model(self.adapter.base), details.pop("base", None)
        details.pop("config", None)
        if trained_on not in (None, Weights(folder, config).fingerprint()):
            raise NlmError(
                f"{name} was trained over other weights than {self.adapter.base} has now.\n"
                "Restore that model, or use the run's model/ folder, which needs no base."
            )
        return folder

    def _follow_the_weights(self, is_old: bool) -> None:
        """They show what config.json does not: the output layer's own parts, a head for masks."""
        config, details = self.config, self.details
        if config.family != "encoder" and self.weights.has_output_bias():
            config.network = self.network_config(output_bias=True)
        # Format 1 believed the config, unless it was of a T5 that does not scale its output.
        asks_weights = not is_old or config.values.get("scale_decoder_outputs") is False
        has_logits = config.family != "encoder" or "mlm" in config.architecture.heads
        if has_logits and config.says_tied and asks_weights and self.weights.has_own_output_table():
            config.network = self.network_config(tied_output=False)
            config.values |= {TIED: False} if config.family == "encoder" else {}
        if config.values["model_type"] == "t5" and not self.weights.has_output_table:
            config.network = self.network_config(tied_output=True)  # Transformers 5 ties every T5.
        is_bare = config.task is None and config.says_tied
        self._fills_masks = is_bare and not self.lacks("mlm", ["word_head"])
        if self._fills_masks:
            config.task = "mlm"
        elif config.task is None and details.get("task") not in HEADS:
            config.task = details.get("task")  # Only our own file names a task that has no head.
        if self.own_task:  # whose outputs are not classes, and mean nothing without its code
            config.task = None

    def _read_generation(self, is_old: bool) -> None:
        """An older folder has these fields in config.json."""
        path, values = self.path / GENERATION, self.config.values
        older = {key: values[key] for key in sorted(generation.FIELDS & values.keys())}
        self.generation = read_json(path) if path.exists() else older
        if is_old:
            self.generation = migration.generation(self.generation) | {"eos_token_id": self.end_ids}
        if self.config.family == "encoder-decoder":
            start_id = self.generation.get("decoder_start_token_id")
            self.config.network = self.network_config(start_id=start_id)

    def detach(self) -> None:
        """Go on from a copy of its small files, which lasts as long as this object."""
        weakref.finalize(self, shutil.rmtree, scratch := Path(mkdtemp()), ignore_errors=True)
        weights = {file.name for file in self.path.glob("*.safetensors")}
        ignore = lambda at, _: weights if Path(at) == self.path else ()  # noqa: E731
        self.path = shutil.copytree(self.path, scratch / "folder", ignore=ignore)
        self.tokenizer = Tokenizer.load(self.path)

    def pin(self, with_weights: bool) -> None:
        """Go on from a copy of what a run reads again, in case the folder changes meanwhile."""
        self.weights.fingerprint()
        if self.revision and not self.adapter:  # A snapshot of the hub never changes.
            return
        weakref.finalize(self, shutil.rmtree, scratch := Path(mkdtemp()), ignore_errors=True)
        copy_sentence_settings(self.path, scratch, self.sentence_settings)
        self._extras, self.tokenizer = scratch, self.tokenizer.with_files_copied_to(scratch)
        if with_weights:
            self.weights.copy_to(scratch)

    def use_new_head(self, task: str, labels: tuple[str, ...]) -> None:
        """From now on it is loaded with this head, whose output layer is random."""
        self.new_layers, self.details = [*self.missing_hidden_layer(task), "head.output"], {}
        self.config.use_head(task, labels)

    @property
    def shared_name(self) -> str:
        """Its name with no local path, for a file that others may see."""
        if self.revision:
            return self.name
        *_, folder, name = ("", *Path(self.name).resolve().parts)
        return folder if name in ("model", "adapter") else name

    @property
    def own_task(self) -> str | None:
        """The name of the user's class that the head was trained for."""
        return self.details.get("own_task")

    @property
    def columns(self) -> Columns:
        """Those of the file that the model was trained on here."""
        return Columns(tuple(self.details.get("text", ())), self.details.get("label"))

    @cached_property
    def sentence_settings(self) -> SentenceSettings:
        found = read_sentence_settings(self.path, self.tokenizer.max_length)
        is_ours = self.details.get("task") == "embed"
        # Format 2 trained both texts of a pair with the default prompt.
        if min(self._begun_in, self.details["format_version"] if is_ours else self._begun_in) < 3:
            return found._replace(pair_prompts=None)
        return found

    def _save_with(self, folder: Path) -> None:
        copy_sentence_settings(self._extras or self.path, folder, self.sentence_settings)

    def fingerprint(self) -> str:
        """A digest of what the model computes, which a harmless edit of its files leaves alone."""
        of_weights, config = self.weights.fingerprint(), self.config
        if self._begun_in == 1:
            return migration.fingerprint(self.path, of_weights)
        # A field that a later release adds has its default here, and so does not count.
        usual = {field.name: field.default for field in dataclasses.fields(config.network)}
        fields = dataclasses.asdict(config.network).items()
        shape = {key: value for key, value in fields if value != usual[key]}
        shape = {key: value for key, value in shape.items() if not key.endswith("_class")}
        parts = [of_weights, shape, config.task, config.labels, self.tokenizer.behaviour()]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def holds(self, parameter: str) -> bool:
        return self.weights.holds(parameter)

    def lacks(self, task: str, layers: Sequence[str]) -> list[str]:
        leaves = {"word_head": "bias", "head.norm": "scale"}
        named = {layer: f"{layer}.{leaves.get(layer, 'kernel')}" for layer in layers}
        return [layer for layer in layers if not self.weights.holds(named[layer], task)]

    @property
    def is_in_bfloat16(self) -> bool:
        return self.weights.are_bfloat16

    @property
    def tells_next_sentences(self) -> bool:
        could = self._fills_masks and self.config.can_tell_next_sentences
        return could and not self.lacks("mlm", ["head.hidden", "head.output"])

    def _trained_values(
        self, like: Parameters, within: str, task: str | None, new: Parameters
    ) -> Parameters:
        def is_of(parts: Iterable[str], name: str) -> bool:
            return any(f"{part}." in name for part in parts)

        stored, weights = self.config.replaced, self.weights
        ours = (name for name in weights.names if ".blocks." in name and is_of(stored, name))
        if unused := [name for name in ours if name.removeprefix(within) not in like]:
            raise NlmError(
                f"{self.name} has weights for {listing(unused)}, which your class now lacks.\n"
                "Pass the code that it was trained with."
            )
        # A class that is new to the model keeps each trained array that has its name and shape.
        replaced = self.config.network.replacements.keys() - stored.keys()
        self.new_parameters = frozenset(
            name
            for name, array in like.items()
            if is_of(replaced, name) and not weights.fits(within + name, array.shape, task)
        )
        return {
            name: put(np.asarray(new[name]), array.sharding)
            if name in new
            else weights.read(within + name, array, task)
            # The largest first, since reading one takes its size again for a moment.
            for name, array in sorted(like.items(), key=lambda item: -item[1].size)
            if name in new or name not in self.new_parameters
        }
