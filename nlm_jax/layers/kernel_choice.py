"""Which attention kernel a run gets, and why."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from flax import nnx

from nlm_jax.config.architecture import Kernel, NetworkConfig, TransformerConfig
from nlm_jax.errors import NlmError
from nlm_jax.layers.attention import Attention, can_be_fused
from nlm_jax.layers.kernel_trials import mask_name, trusted_kernel
from nlm_jax.layers.stack import configured
from nlm_jax.parameters import ModuleType
from nlm_jax.runtime.hardware import Devices, present_devices

FUSED: dict[str, tuple[Kernel, ...]] = {"cuda": ("cudnn", "cudnn-masked"), "tpu": ("splash",)}


class Choice(NamedTuple):
    """The attention kernel of a run, with the reason for it."""

    kernel: Kernel
    reason: str = ""  # why it is not the fastest one
    is_used: bool = True

    def describe(self) -> str:
        name = self.kernel if self.is_used else "no kernel"
        return f"Attention: {name}" + (f", since {self.reason}." if self.reason else ".")


def choose_kernel(
    stacks: Sequence[NetworkConfig],
    devices: Devices,
    asked: Kernel | None = None,
    deterministic: bool = False,
) -> Choice:
    """Choose for a model whose stacks have these configs.

    On devices that are here, a fused kernel must first pass its trials against the plain op, for
    the rows that the configs promise. An attention layer tries any other rows when it meets them.
    """
    fused = FUSED.get(devices.platform, ())
    obstacle = next(filter(None, (obstacle_to_fusing(stack, devices) for stack in stacks)), None)
    if asked not in (None, "blockwise") and (obstacle or asked not in fused):
        problem = obstacle or f"these devices have {fastest_on(devices)}"
        raise NlmError(f"train.attention_kernel is {asked}, but {problem}.\nLeave it out.")
    if obstacle or asked == "blockwise":
        is_used = isinstance(stacks[0], TransformerConfig)
        return Choice("blockwise", obstacle or "train.attention_kernel says so", is_used)
    choice = Choice(asked or fused[0])
    if choice.kernel == "cudnn" and fastest_on(devices) != "cudnn":
        choice = Choice(
            "cudnn-masked", "cuDNN takes packed rows without a mask only from Hopper on"
        )
    if not devices.are_here:
        return choice
    trusted = {k for stack in stacks for k in _trusted(choice.kernel, stack, deterministic)}
    slowest = max(trusted, key=[*fused, "blockwise"].index)
    reason = f"{choice.kernel} failed its trial on this device"
    return choice if slowest == choice.kernel else Choice(slowest, reason)


def fastest_on(devices: Devices) -> Kernel:
    """Name the best fused kernel of some accelerators."""
    kernel = FUSED[devices.platform][0]
    return "cudnn-masked" if kernel == "cudnn" and not devices.is_hopper_or_later else kernel


def _trusted(kernel: Kernel, stack: NetworkConfig, deterministic: bool) -> Iterator[Kernel]:
    """Try the kernel with each mask of a stack, for the rows that its config promises."""
    assert isinstance(stack, TransformerConfig)
    masks = [mask_name(stack.causal, stack.of_layer(n).window) for n in range(stack.layers)]
    if stack.cross_attention:
        masks.append("cross")
    fused = replace(stack, attention_kernel=kernel)
    return (trusted_kernel(fused, mask, deterministic) for mask in dict.fromkeys(masks))


def stacks_of_any(module: nnx.Module, **changes: Any) -> list[TransformerConfig]:
    """Return each distinct config of the attention layers in any module, with these changes."""
    layers = (layer for _, layer in nnx.iter_modules(module) if isinstance(layer, Attention))
    changes["attention_kernel"] = "blockwise"
    configs = (replace(layer.config, attention_class=type(layer), **changes) for layer in layers)
    return list(dict.fromkeys(configs))


def for_inference(model: ModuleType, most_texts: int | None) -> ModuleType:
    """Return the model without dropout, and with a fused kernel if there is one."""
    if not type(model).__module__.startswith("nlm_jax."):  # It may have Flax's own dropout.
        (model := nnx.clone(model, variables=False)).eval()
    devices = present_devices()
    changes = {"attention_dropout": 0.0, "packed": True, "most_texts": most_texts}
    if devices.platform not in FUSED or not (stacks := stacks_of_any(model, **changes)):
        return model
    kernel = choose_kernel(stacks, devices).kernel
    return configured(model, attention_kernel=kernel, **changes)


def obstacle_to_fusing(model: NetworkConfig, devices: Devices) -> str | None:
    """Say why a model can have no fused kernel on these devices, if it cannot."""
    if not isinstance(model, TransformerConfig):
        return "the model is not a Transformer"
    head_width = model.query_width // model.heads
    widest = 256 if devices.is_hopper_or_later else 128
    if model.attention_class and not can_be_fused(model.attention_class):
        return f"{model.attention_class.__name__} changes more than the queries and keys"
    if devices.platform not in FUSED or devices.precision != "bfloat16":
        return f"there is no fused kernel for this hardware ({devices.kind})"
    if model.has_relative_positions:
        return "the fused kernel takes no relative position bias"
    if devices.platform == "cuda" and (head_width % 8 or head_width > widest):
        return f"cuDNN needs a head's width, {head_width}, to be a multiple of 8 up to {widest}"
    if model.precision != "bfloat16":
        return "the fused kernel needs train.precision=bfloat16"
    if model.attention_dropout:
        return "the fused kernel cannot drop attention weights (it needs model.attention_dropout=0)"
    return None
