"""The kernels against the plain op, and in programs for hardware that is not here."""

import dataclasses
from functools import partial

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from nlm_jax import NlmError, ops
from nlm_jax.config.run import DecodeConfig
from nlm_jax.decoding import generate
from nlm_jax.kernels import blockwise, chunked_loss, fused
from nlm_jax.kernels.masks import MaskSpec
from nlm_jax.layers.kernel_choice import choose_kernel
from nlm_jax.models import PRESETS
from nlm_jax.ops.losses import vocabulary_loss
from nlm_jax.runtime import hardware
from tests import pretend_gpu
from tests.helpers import planned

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
    """Attend with a mask from positions, as a cached step does."""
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
        for kernel in ("blockwise", "splash", "cudnn", "cudnn-masked")
        for name in MASKS
        if kernel == "cudnn" or "unpacked" not in name
    ],
)
def test_a_kernel_gives_the_plain_ops_outputs_and_gradients(kernel, name, monkeypatch):
    """Splash is interpreted. Of cuDNN, only what we hand it is checked, through a stand-in."""
    monkeypatch.setattr(blockwise, "LONGEST_PLAIN", 8)
    monkeypatch.setattr(blockwise, "BLOCK", 8)
    mask, options = MASKS[name], {"packed": "unpacked" not in name, "interpret": True}
    options["most_texts"] = 2
    attend, tolerance = partial(fused.fused_attention, kernel, heads=4, **options), 0.02
    if kernel == "blockwise":
        attend, tolerance = partial(blockwise.blockwise_attention, PLAIN), 1e-6
    with pretend_gpu.stand_in_cudnn():
        results = with_gradients(attend, mask)
    for found, expected in zip(results, with_gradients(plain, mask), strict=True):
        assert_allclose(found, expected, atol=tolerance * np.abs(expected).max())


def test_more_texts_than_were_promised_give_nan_and_no_wrong_number():
    segments, x = np.array([[1, 2, 3, 3]]), np.ones((1, 4, 32), np.float32)
    with pretend_gpu.stand_in_cudnn():
        mixed = fused.fused_attention(
            "cudnn", x, x, x, MaskSpec(segments, segments), heads=4, most_texts=2
        )
    assert np.isnan(mixed.astype(np.float32)).all(-1).tolist() == [[False, False, True, True]]


def test_a_padded_vocabulary_changes_neither_the_loss_nor_its_gradients(monkeypatch):
    vocabulary, generator = 250, np.random.default_rng(0)
    x, table, bias = (generator.normal(size=s) for s in ((2, 8, 4), (vocabulary, 4), vocabulary))
    labels = generator.integers(vocabulary, size=(2, 8))

    def ours(x, table, bias):
        return vocabulary_loss(x, table, labels, np.ones((2, 8)), bias=bias, smoothing=0.1)

    def optaxs(x, table, bias):
        targets = optax.smooth_labels(jax.nn.one_hot(labels, vocabulary), 0.1)
        return optax.softmax_cross_entropy(x @ table.T + bias, targets).sum()

    monkeypatch.setattr(chunked_loss, "platform", lambda: "gpu")
    monkeypatch.setattr(chunked_loss, "LOGITS_ON_AN_ACCELERATOR", 2**10)
    found, expected = (jax.jit(jax.value_and_grad(f, (0, 1, 2))) for f in (ours, optaxs))
    assert "f32[4,256]" in str(found.trace(x, table, bias).jaxpr)
    jax.tree.map(
        partial(assert_allclose, atol=1e-4), found(x, table, bias), expected(x, table, bias)
    )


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
    plan = planned(task, settings, devices).on(jax.devices())
    version = "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version"
    monkeypatch.setattr(version, lambda: 91100)
    program = plan.step().trace(plan.batch).lower(lowering_platforms=(platform,)).as_text()
    assert [call for call in calls if call not in program] == []


def test_a_translator_decodes_on_several_tpu_chips(monkeypatch):
    settings = {"model.name": "transformer-small", "mesh.fsdp": 2, "mesh.tensor": 2}
    plan = planned("translate", settings, "4xtpu-v5e").on(jax.devices())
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
        next(generate.generate(plan.module, [[5, 6]] * 4, [8] * 4, [0] * 4, strategy))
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
        hardware.named_devices("1xh100"),
    )
    assert choose_kernel([model], gpu, None).describe() == "Attention: cudnn."
    choice = choose_kernel([dataclasses.replace(model, **changes)], gpu, None)
    assert choice.kernel == "blockwise" and reason in choice.describe()
    with pytest.raises(NlmError, match=reason):
        choose_kernel([dataclasses.replace(model, **changes)], gpu, "cudnn")


@pytest.mark.parametrize(
    ("gpu", "head_width", "kernel"),
    [("h100", 256, "cudnn"), ("a100", 256, "blockwise"), ("a100", 128, "cudnn-masked")],
)
def test_offsets_and_wide_heads_need_hopper(gpu, head_width, kernel):
    model = dataclasses.replace(PRESETS["llama-tiny"], precision="bfloat16", head_width=head_width)
    assert choose_kernel([model], hardware.named_devices(f"1x{gpu}")).kernel == kernel
