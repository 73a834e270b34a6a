"""The kernels against the plain op, and in programs for hardware that is not here."""

import dataclasses
from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from nlm_jax import NlmError, hardware, ops
from nlm_jax.api import planning
from nlm_jax.api.run import configured
from nlm_jax.config.run import DecodeConfig
from nlm_jax.decoding import generate
from nlm_jax.kernels import blockwise, fused
from nlm_jax.kernels.masks import MaskSpec
from nlm_jax.layers.kernel_choice import choose_kernel
from nlm_jax.models import PRESETS

PLAIN = partial(ops.multi_head_attention, heads=4)
SEGMENTS = np.array([[1] * 9 + [2] * 20 + [0] * 4, [1] * 33])
MASKS = {
    "full": MaskSpec(SEGMENTS, SEGMENTS),
    "causal": MaskSpec(SEGMENTS, SEGMENTS, causal=True),
    "window": MaskSpec(SEGMENTS, SEGMENTS, causal=True, window=5),
    "cross": MaskSpec(SEGMENTS, SEGMENTS[:, 4:15]),
    "window both ways": MaskSpec(SEGMENTS, SEGMENTS, window=5),
}
ALONE = np.array([[1] * 20 + [0] * 13, [1] * 33])
MASKS |= {
    f"unpacked {name}": mask._replace(
        query_segments=ALONE, key_segments=ALONE[:, 14:25] if name == "cross" else ALONE
    )
    for name, mask in MASKS.items()
}


def plain(queries, keys, values, mask):
    """With its mask from positions, as a cached step has it."""
    own, seen = map(ops.segment_positions, mask[:2])
    near = ops.distance_mask(own, seen, causal=mask.causal, window=mask.window)
    return ops.multi_head_attention(
        queries, keys, values, ops.segment_mask(*mask[:2]) & near, heads=4
    )


def with_gradients(attend, mask):
    generator, seen = np.random.default_rng(0), mask.key_segments.shape[1]
    shapes = (2, 33, 32), (2, seen, 16), (2, seen, 16), (2, 33, 32)
    *inputs, direction = (generator.normal(size=shape).astype(np.float32) for shape in shapes)

    def of_the_texts(*arrays):
        return attend(*arrays, mask).astype(np.float32) * (mask.query_segments != 0)[..., None]

    def both(*inputs):
        output, backward = jax.vjp(of_the_texts, *inputs)
        return output, *backward(direction)

    return jax.jit(both)(*inputs)


@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        (kernel, name)
        for kernel in ("blockwise", "splash", "cudnn")
        for name in MASKS
        if kernel == "cudnn" or "unpacked" not in name
    ],
)
def test_a_kernel_gives_the_plain_ops_outputs_and_gradients(kernel, name, monkeypatch):
    """Splash is interpreted. Of cuDNN, only what we hand it is checked, through XLA's stand-in."""
    monkeypatch.setattr(blockwise, "LONGEST_PLAIN", 8)
    monkeypatch.setattr(blockwise, "BLOCK", 8)
    library = jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, library.__name__, lambda *a, implementation, **k: library(*a, **k))
    mask, options = MASKS[name], {"packed": "unpacked" not in name, "interpret": True}
    attend, tolerance = partial(fused.fused_attention, kernel, heads=4, **options), 0.02
    if kernel == "blockwise":
        attend, tolerance = partial(blockwise.blockwise_attention, PLAIN), 1e-6
    for found, expected in zip(
        with_gradients(attend, mask), with_gradients(plain, mask), strict=True
    ):
        assert_allclose(found, expected, atol=tolerance * np.abs(expected).max())


def test_blockwise_memory_grows_in_line_with_the_length():
    def memory(length):
        x, segments = np.ones((1, length, 16), np.float32), np.ones((1, length), np.int32)

        def loss(x, segments):
            return blockwise.blockwise_attention(
                PLAIN, x, x, x, MaskSpec(segments, segments, True)
            ).sum()

        return (
            jax.jit(jax.grad(loss))
            .lower(x, segments)
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    assert memory(8192) < 4.5 * memory(2048)


@pytest.mark.parametrize("task", ["classify", "lm", "translate"])
@pytest.mark.parametrize(
    ("devices", "platform", "calls"),
    [
        ("4xh100", "cuda", ["cudnn$fmha", "Backward"]),
        ("4xtpu-v5e", "tpu", ["splash_mha_fwd", "splash_mha_dkv"]),
    ],
)
def test_the_training_step_lowers_with_the_fused_kernel_in_it(
    task, devices, platform, calls, monkeypatch
):
    name = {"classify": "bert-mini", "lm": "gpt2-124m", "translate": "transformer-small"}[task]
    settings = {"model.name": name, "data.max_length": 200, "mesh.fsdp": 2, "mesh.tensor": 2}
    plan = planning.plan(configured(task, None, {}, settings), devices).on(jax.devices())
    version = "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version"
    monkeypatch.setattr(version, lambda: 91100)
    program = plan.step().trace(plan.batch).lower(lowering_platforms=(platform,)).as_text()
    assert [call for call in calls if call not in program] == []


def test_a_translator_decodes_on_several_tpu_chips(monkeypatch):
    settings = {"model.name": "transformer-small", "mesh.fsdp": 2, "mesh.tensor": 2}
    plan = planning.plan(configured("translate", None, {}, settings), "4xtpu-v5e").on(jax.devices())
    programs, begin = [], generate._begin

    def lowered(*arguments):
        programs.append(
            jax.jit(begin.__wrapped__, static_argnums=(0, 1, 2, 3))
            .trace(*arguments)
            .lower(lowering_platforms=("tpu",))
            .as_text()
        )
        raise KeyboardInterrupt

    monkeypatch.setattr(generate, "_begin", lowered)
    monkeypatch.setattr(generate, "for_steps", lambda parameters, precision: parameters)
    strategy = generate.Strategy.of(DecodeConfig(), [1], 100)
    with pytest.raises(KeyboardInterrupt):
        next(generate.generate(plan.model, [[5, 6]] * 4, [8] * 4, [0] * 4, strategy))
    assert "splash_mha_fwd" in programs[0]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"attention_dropout": 0.1}, "model.attention_dropout=0"),
        ({"precision": "float32"}, "train.precision=bfloat16"),
        ({"positions": "relative"}, "relative position bias"),
        ({"heads": 64}, "a multiple of 8"),
    ],
)
def test_no_setting_is_given_up_for_a_fused_kernel(changes, reason):
    model, gpu = (
        dataclasses.replace(PRESETS["bert-base"], precision="bfloat16"),
        hardware.named_devices("1xa100"),
    )
    assert choose_kernel(model, gpu, None).describe() == "Attention: cudnn."
    choice = choose_kernel(dataclasses.replace(model, **changes), gpu, None)
    assert choice.kernel == "blockwise" and reason in choice.describe()
    with pytest.raises(NlmError, match=reason):
        choose_kernel(dataclasses.replace(model, **changes), gpu, "cudnn")
