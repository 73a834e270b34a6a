"""Which attention kernel a run gets, and why."""

from dataclasses import replace
from typing import NamedTuple

import jax
from flax import nnx

from nlm_jax.config.architecture import Kernel, NetworkConfig, TransformerConfig
from nlm_jax.errors import NlmError
from nlm_jax.hardware import Devices, present_devices
from nlm_jax.layers.attention import can_use_kernels
from nlm_jax.layers.stack import Stack, configured
from nlm_jax.parameters import ModuleType

FUSED: dict[str, Kernel] = {"cuda": "cudnn", "tpu": "splash"}


class Choice(NamedTuple):
    kernel: Kernel
    reason: str = ""  # why it is not a fused one
    is_used: bool = True

    def describe(self) -> str:
        name = self.kernel if self.is_used else "no kernel"
        return f"Attention: {name}" + (f", since {self.reason}." if self.reason else ".")


def choose_kernel(model: NetworkConfig, devices: Devices, asked: Kernel | None) -> Choice:
    """No setting is given up for a fused kernel's sake."""
    fused, obstacle = FUSED.get(devices.platform), _obstacle(model, devices)
    if asked not in (None, "blockwise") and (obstacle or asked != fused):
        raise NlmError(
            f"train.attention_kernel is {asked}, but {obstacle or f'these devices have {fused}'}."
            "\nLeave it out."
        )
    if fused and not obstacle and asked != "blockwise":
        return Choice(fused)
    is_used = isinstance(model, TransformerConfig) and can_use_kernels(model)
    return Choice("blockwise", obstacle or "train.attention_kernel says so", is_used)


def for_inference(model: ModuleType) -> ModuleType:
    """With the fused kernel if there is one, since dropout is then no obstacle."""
    if jax.default_backend() == "cpu":
        return model
    stacks = (part for _, part in nnx.iter_modules(model) if isinstance(part, Stack))
    if (stack := next(stacks, None)) is None:
        return model
    plain = replace(stack.config, attention_dropout=0.0)
    kernel = choose_kernel(plain, present_devices(), None).kernel
    return configured(nnx.clone(model), attention_dropout=0.0, attention_kernel=kernel)


def _obstacle(model: NetworkConfig, devices: Devices) -> str | None:
    if not isinstance(model, TransformerConfig):
        return "the model is not a Transformer"
    head_width = model.query_width // model.heads
    if model.attention_class and not can_use_kernels(model):
        return f"{model.attention_class.__name__} changes more than the queries and keys"
    if devices.platform not in FUSED or devices.precision != "bfloat16":
        return f"there is no fused kernel for this hardware ({devices.kind})"
    if model.has_relative_positions:
        return "the fused kernel takes no relative position bias"
    if devices.platform == "cuda" and (head_width % 8 or head_width > 128):
        return f"cuDNN needs a head's width, {head_width}, to be a multiple of 8 up to 128"
    if model.precision != "bfloat16":
        return "the fused kernel needs train.precision=bfloat16"
    if model.attention_dropout:
        return "the fused kernel cannot drop attention weights (it needs model.attention_dropout=0)"
    return None
