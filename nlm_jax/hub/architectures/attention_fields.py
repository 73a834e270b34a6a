"""Rotary positions and windows, which several architectures state alike."""

import math
import reprlib
from collections.abc import Sequence
from typing import Any, NoReturn

from nlm_jax.config.architecture import RotaryScaling, TransformerConfig
from nlm_jax.errors import NlmError
from nlm_jax.hub.architectures.table import Values

ROTARY_KEYS = ("rope_scaling", "rope_parameters", "rope_theta", "partial_rotary_factor")
LOCAL, GLOBAL = "sliding_attention", "full_attention"
FIRST = "original_max_position_embeddings"
SHARE = "partial_rotary_factor"


def read_rotary(values: Values, usual_base: float = 10_000) -> dict[str, Any]:
    """Read `rope_theta` and `rope_scaling`, for which Transformers 5 has one table."""
    if (fields := read_partly_rotary(values, usual_base, 1)).pop("rotary_share") != 1:
        _refuse_rotary(values)
    return fields


def read_partly_rotary(values: Values, usual_base: float, usual_share: float) -> dict[str, Any]:
    """Read the same for an architecture that follows `partial_rotary_factor`."""
    rope = values.get("rope_scaling") or values.get("rope_parameters") or {}
    base: Any = rope.get("rope_theta", values.get("rope_theta", usual_base))
    share: Any = rope.get(SHARE, values.get(SHARE, usual_share))
    scaling = _scaling(rope, values)
    fields = {"rotary_base": float(base), "rotary_scaling": scaling, "rotary_share": float(share)}
    if scaling and scaling.kind == "longrope":
        return fields | {"max_positions": scaling.first_positions}
    return fields


def _refuse_rotary(values: Values) -> NoReturn:
    stated = reprlib.repr({key: values[key] for key in ROTARY_KEYS if values.get(key)})
    raise NlmError(f"rotary positions with {stated} are not supported.")


def _scaling(rope: Values, values: Values) -> RotaryScaling | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if values.get("model_type") == "phi3" and kind in ("su", "yarn"):  # These are its older names.
        kind = "longrope"
    if kind not in ("default", "linear", "llama3", "yarn", "longrope"):
        _refuse_rotary(values)
    if kind in ("default", "linear"):
        return RotaryScaling(kind=kind, factor=rope["factor"]) if kind == "linear" else None
    first = values.get(FIRST) or rope.get(FIRST) or values["max_position_embeddings"]
    if kind == "llama3":
        few, many = rope["low_freq_factor"], rope["high_freq_factor"]
        return RotaryScaling(
            factor=rope["factor"], first_positions=first, few_turns=few, many_turns=many
        )
    factor = rope.get("factor") or values["max_position_embeddings"] / first
    if kind == "longrope":
        sharpening = math.sqrt(1 + math.log(max(factor, 1), first))
        return RotaryScaling(
            kind=kind,
            factor=factor,
            first_positions=first,
            amplitude=rope.get("attention_factor") or sharpening,
            wave_factors=rope["short_factor"],
        )

    def amplitude(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    over, under = rope.get("mscale"), rope.get("mscale_all_dim")
    usual = amplitude(over) / amplitude(under) if over and under else amplitude(1)
    return RotaryScaling(
        kind="yarn",
        factor=factor,
        first_positions=first,
        few_turns=rope.get("beta_slow") or 1,
        many_turns=rope.get("beta_fast") or 32,
        amplitude=rope.get("attention_factor") or usual,
        whole_pairs=rope.get("truncate", True),
    )


def write_rotary(config: TransformerConfig) -> dict[str, Any]:
    if (scaling := config.rotary_scaling) is None:
        return {"rope_theta": config.rotary_base}
    rope: dict[str, Any] = {"rope_type": scaling.kind, "factor": scaling.factor}
    if scaling.kind == "llama3":
        rope |= {"low_freq_factor": scaling.few_turns, "high_freq_factor": scaling.many_turns}
    elif scaling.kind == "yarn":
        rope |= {"beta_slow": scaling.few_turns, "beta_fast": scaling.many_turns}
        rope |= {"attention_factor": scaling.amplitude, "truncate": scaling.whole_pairs}
    elif scaling.kind == "longrope":
        rope |= {key: list(scaling.wave_factors) for key in ("short_factor", "long_factor")}
        rope["attention_factor"] = scaling.amplitude
    if scaling.kind != "linear":
        rope[FIRST] = scaling.first_positions
    return {"rope_theta": config.rotary_base, "rope_scaling": rope}


def read_windows(kinds: Sequence[str], window: int | None) -> dict[str, Any]:
    """Read the window and its pattern from the kind of each layer."""
    if not {*kinds} <= {LOCAL, GLOBAL} or (LOCAL in kinds and not window):
        raise NlmError(f"layer_types has {' and '.join(sorted({*kinds}))}, which is not supported.")
    pattern = tuple("local" if kind == LOCAL else "global" for kind in kinds)
    return {
        "window": window if LOCAL in kinds else None,
        "layer_types": pattern if len({*kinds}) > 1 else (),
    }


def layer_kinds(config: TransformerConfig) -> list[str]:
    """Name the kind of each layer, as Transformers does."""
    return [LOCAL if config.of_layer(n).window else GLOBAL for n in range(config.layers)]


def write_local_and_global(config: TransformerConfig) -> dict[str, Any]:
    kinds = layer_kinds(config)
    wide = write_rotary(config)
    wide = {"rope_type": "default", "rope_theta": wide["rope_theta"]} | wide.get("rope_scaling", {})
    local = {"rope_type": "default", "rope_theta": config.local_rotary_base or config.rotary_base}
    return {"layer_types": kinds, "rope_parameters": {LOCAL: local, GLOBAL: wide}}


def read_local_and_global(
    values: Values, kinds: Sequence[str], window: int, bases: tuple[float, float]
) -> dict[str, Any]:
    """Read a rotary base for each kind of layer. Older folders state them as `bases`."""
    tables = values.get("rope_parameters") or {}
    local = tables.get(LOCAL) or {}
    wide = (tables.get(GLOBAL) or {}) | (values.get("rope_scaling") or {})
    if any(table.get(SHARE, 1) != 1 for table in (local, wide, values)):
        _refuse_rotary(values)
    if _scaling(local, values) or not tables.keys() <= {LOCAL, GLOBAL}:
        raise NlmError(f"rope_parameters is {tables}, which is not supported.")
    return read_windows(kinds, window) | {
        "local_rotary_base": float(local.get("rope_theta", bases[0])) if LOCAL in kinds else None,
        "rotary_base": float(wide.get("rope_theta", bases[1])),
        "rotary_scaling": _scaling(wide, values),
    }
