"""Specs: that they are frozen, and that any module can be saved by one and loaded again."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

import nlm_jax
from nlm_jax import NlmError, hub
from nlm_jax.hub.architectures import PUBLISHED
from nlm_jax.models import (
    BiLMConfig,
    Decoder,
    Elmo,
    Encoder,
    EncoderDecoder,
    HeadConfig,
    MaskedLanguageModel,
    Seq2Seq,
    Seq2SeqConfig,
    SequenceClassifier,
    TokenClassifier,
    TransformerConfig,
)
from nlm_jax.parameters import LowRank, join_parameters, split_parameters
from nlm_jax.runtime.sharding import make_mesh
from nlm_jax.tokenizers.training import numerals
from tests import helpers
from tests.hub import peers

IDS = np.array([[0, 9, 4, 8, 5, 3, 7, 9, 2]])
ONE_DEVICE = {"mesh.data": 1}
TOKENIZER = numerals(11)
TINY = TransformerConfig(vocab_size=12, layers=2, width=16, heads=2, feed_forward_width=24)


class Own(nnx.Module):
    def __init__(self, width=8, layers=2, *, rngs):
        self.tokens = nnx.Embed(12, width, rngs=rngs)
        self.blocks = nnx.List([nnx.Linear(width, width, rngs=rngs) for _ in range(layers)])
        self.norm = nnx.BatchNorm(width, use_running_average=True, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, deterministic=True, rngs=rngs)
        self.seen = nnx.Variable(jax.random.randint(rngs(), (), 2**24, 2**30))

    def __call__(self, ids):
        x = self.tokens(ids)
        for block in self.blocks:
            x += jnp.tanh(block(x))
        return self.tokens.attend(self.dropout(self.norm(x)))


def with_low_rank(module, *endings):
    graph, parameters = split_parameters(module)
    generator = np.random.default_rng(0)
    for name in [name for name in parameters if name.endswith(endings)]:
        *layers, inputs, outputs = parameters[name].shape
        a = generator.normal(0, 0.3, (*layers, inputs, 2)).astype(np.float32)
        b = generator.normal(0, 0.3, (*layers, 2, outputs)).astype(np.float32)
        parameters[name] = LowRank(parameters[name], jnp.asarray(a), jnp.asarray(b))
    return join_parameters(graph, parameters)


def saved(module, folder, task, labels=(), tokenizer=TOKENIZER):
    hub.save(hub.spec_of(module, tokenizer, task, labels), module, folder)
    return hub.open_model(str(folder))


def ours(module, task):
    if task == "mlm":
        return module(IDS, masked=np.arange(IDS.shape[1])[None])[0]
    return helpers.run(module, IDS, IDS) if task == "translate" else helpers.run(module, IDS)


def theirs(model, task):
    import torch

    ids = torch.tensor(IDS)
    more = {"decoder_input_ids": ids} if task == "translate" else {}
    with torch.no_grad():
        return model.eval()(input_ids=ids, **more)[0].numpy()


def test_a_changed_spec_leaves_the_first_as_it_was(tiny_bert):
    spec = hub.open_model(str(tiny_bert))
    before = dict(spec.config.values), spec.fingerprint(), spec.stop_ids
    changed = spec.with_new_head("tag", ("a", "b")).with_stop_ids([7])
    assert (changed.config.labels, changed.stop_ids) == (("a", "b"), [7])
    assert (spec.config.values, spec.fingerprint(), spec.stop_ids) == before
    for record in (spec, spec.config):
        with pytest.raises(dataclasses.FrozenInstanceError):
            record.name = "other"


def test_a_pinned_spec_outlives_its_folder_and_then_deletes_its_copy(tmp_path):
    folder = helpers.write_tiny_bert(tmp_path)
    spec = hub.open_model(str(folder))
    expected = ours(hub.build_encoder(spec, spec.network, make_mesh(data=1)), "embed")
    pinned = hub.pinned(spec, with_weights=True)
    (folder / "model.safetensors").unlink()
    assert_array_equal(
        ours(hub.build_encoder(pinned, spec.network, make_mesh(data=1)), "embed"), expected
    )
    copy = pinned.scratch.path
    del pinned
    assert not copy.exists()


def test_unused_generation_settings_are_reported_once_for_all_copies(tmp_path, capsys):
    saved(helpers.random_model("gpt2"), folder := tmp_path / "model", "lm")
    (folder / "generation_config.json").write_text('{"num_beams": 3}')
    spec = hub.open_model(str(folder))
    assert spec.constraints == hub.pinned(spec.with_stop_ids([1]), False).constraints
    assert capsys.readouterr().err.count("num_beams") == 1


@pytest.mark.peer
@pytest.mark.parametrize(
    ("kind", "task"),
    [(kind, None) for kind in PUBLISHED]
    + [(kind, "classify") for kind in ("distilbert", "roberta", "deberta-v2", "modernbert")]
    + [("gpt2", "classify"), ("bart", "classify"), ("bert", "tag"), ("modernbert", "tag")],
)
def test_transformers_opens_a_loaded_module_with_the_same_outputs(kind, task, tmp_path):
    base = peers.write_folder(kind, tmp_path / "base", task)
    model = nlm_jax.load(base, settings=ONE_DEVICE)
    spec = saved(model.module, tmp_path / "saved", model.task, model.labels, model.tokenizer)
    assert (spec.config.task, spec.config.labels) == (model.task, model.labels)
    expected = theirs(peers.opened(kind, base, task), model.task)
    assert_allclose(theirs(peers.opened(kind, spec.path, task), model.task), expected, atol=1e-5)
    again = split_parameters(hub.load_into(spec, model.module, make_mesh(data=1)))[1]
    for name, array in split_parameters(model.module)[1].items():
        assert_allclose(again[name], array, atol=1e-6)


@pytest.mark.peer
def test_a_shallower_student_is_saved_without_the_fields_of_its_run(tiny_bert, tmp_path):
    import transformers

    teacher = hub.open_model(str(tiny_bert))
    network = teacher.network_config(layers=1, rematerialize=True, packed=False)
    student = helpers.randomised(lambda rngs: Encoder(network, rngs=rngs))
    in_bfloat16 = Encoder(dataclasses.replace(network, precision="bfloat16"), rngs=nnx.Rngs(0))
    spec = hub.spec_of(in_bfloat16, teacher.tokenizer, "embed")
    hub.save(spec, student, tmp_path / "student")
    model = transformers.AutoModel.from_pretrained(tmp_path / "student")
    assert (model.config.model_type, model.config.num_hidden_layers) == ("bert", 1)
    assert_allclose(theirs(model, "embed"), ours(student, "embed"), atol=1e-4)


@pytest.mark.peer
@pytest.mark.parametrize(
    ("shape", "kind"),
    [("gpt2", "gpt2"), ("llama", "llama"), ("window", "mistral"), ("original", "marian")],
)
def test_a_module_from_a_config_is_saved_with_its_updates_merged(shape, kind, tmp_path):
    task = "translate" if kind == "marian" else "lm"
    module = with_low_rank(helpers.random_model(shape), "query.kernel")
    spec = saved(module, tmp_path / "saved", task)
    assert spec.config.values["model_type"] == kind
    expected = ours(module, task)
    assert_allclose(theirs(peers.opened(kind, spec.path), task), expected, atol=2e-4)
    again = hub.load_into(spec, helpers.random_model(shape), make_mesh(data=1))
    assert_allclose(ours(again, task), expected, atol=2e-4)


@pytest.mark.peer
@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe", "gemma3_text", "t5"])
def test_sizes_that_follow_from_others_are_stated_for_transformers(kind, tmp_path):
    base = hub.open_model(str(peers.write_folder(kind, tmp_path / "base")))
    network = dataclasses.replace(
        base.network, head_width=None, key_value_heads=None, score_width=None
    )
    make = EncoderDecoder if kind == "t5" else Decoder
    module = helpers.randomised(lambda rngs: make(network, rngs=rngs))
    spec = saved(module, tmp_path / "saved", task := base.config.task)
    assert_allclose(theirs(peers.opened(kind, spec.path), task), ours(module, task), atol=5e-4)


def classifier(network=TINY, **head):
    return lambda rngs: SequenceClassifier(network, HeadConfig(outputs=3, **head), rngs=rngs)


PRE_NORM = dataclasses.replace(TINY, norm_first=True)
RECURRENT = {"vocab_size": 12, "width": 8}


@pytest.mark.parametrize(
    ("make", "task", "model_type"),
    [
        (classifier(pooling="mean_block"), "classify", "bert"),
        (classifier(PRE_NORM, pooling="mean_block"), "classify", "nlm-encoder"),
        (classifier(pooling="mean", activation="silu", norm_like=TINY), "classify", "nlm-encoder"),
        (classifier(BiLMConfig(**RECURRENT), hidden=False), "classify", "nlm-bilm"),
        (lambda rngs: TokenClassifier(TINY, HeadConfig(outputs=2), rngs=rngs), "answer", "bert"),
        (lambda rngs: MaskedLanguageModel(TINY, rngs=rngs), "mlm", "bert"),
        (lambda rngs: Decoder(TINY, rngs=rngs), "lm", "nlm-decoder"),
        (lambda rngs: Seq2Seq(Seq2SeqConfig(**RECURRENT), rngs=rngs), "translate", "nlm-seq2seq"),
        (lambda rngs: Elmo(BiLMConfig(**RECURRENT), rngs=rngs), "embed", "nlm-bilm"),
    ],
)
def test_any_module_of_the_library_loads_without_its_code(make, task, model_type, tmp_path):
    module = helpers.randomised(make)
    spec = saved(module, tmp_path / "saved", task)
    assert (spec.config.values["model_type"], spec.config.unknown_keys) == (model_type, [])
    if task == "embed":
        again = hub.build_encoder(spec, spec.network, make_mesh(data=1))
    else:
        again = nlm_jax.load(spec.path, settings=ONE_DEVICE).module
    assert_allclose(ours(again, task), ours(module, task), atol=1e-5)


@pytest.mark.parametrize(
    ("task", "labels", "message"),
    [
        ("clasify", (), "classify"),
        ("lm", (), "not for lm"),
        ("regress", (), "3 output"),
        ("classify", ("a", "b"), "3 output.*2 labels"),
        ("classify", ("a", "b", "a"), "each once"),
    ],
)
def test_a_task_or_labels_that_do_not_suit_the_module_are_refused(task, labels, message):
    with pytest.raises(NlmError, match=message):
        hub.spec_of(nnx.eval_shape(lambda: classifier()(nnx.Rngs(0))), TOKENIZER, task, labels)


def test_a_subclass_or_a_module_with_another_layer_is_not_saved_as_the_published_one():
    class Mine(Encoder):
        pass

    changed = Encoder(TINY, rngs=nnx.Rngs(0))
    changed.extra = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    for module in (Mine(TINY, rngs=nnx.Rngs(0)), changed):
        assert hub.spec_of(module, TOKENIZER, "embed").module_class == type(module).__name__


def test_a_module_of_ones_own_comes_back_with_its_buffers_and_in_shards(tmp_path):
    module = Own(rngs=nnx.Rngs(0))
    module.norm.mean[...] = jnp.arange(8.0)
    spec = hub.spec_of(module, TOKENIZER, "lm", max_positions=48)
    hub.save(spec, module, folder := tmp_path / "own", {"max_length": 32})
    assert json.loads((folder / "config.json").read_text())["module_class"] == "Own"
    assert load_file(folder / "model.safetensors").keys() == split_parameters(module)[1].keys()

    spec = hub.open_model(str(folder))
    assert (spec.config.family, spec.config.task, spec.config.unknown_keys) == ("decoder", "lm", [])
    assert (spec.network.vocab_size, spec.network.max_positions) == (TOKENIZER.vocab_size, 48)
    spec.check_length(48)
    with pytest.raises(NlmError, match="has 48 positions"):
        spec.check_length(1000)
    for other in (Own(rngs=nnx.Rngs(1)), nnx.eval_shape(lambda: Own(rngs=nnx.Rngs(1)))):
        again = hub.load_into(spec, other, make_mesh(data=2, fsdp=2))
        assert again is not other
        assert_allclose(ours(again, "lm"), ours(module, "lm"), atol=1e-5)
        assert int(again.seen[...]) == int(module.seen[...])
        assert_array_equal(*(jax.random.key_data(m.dropout.rngs.key[...]) for m in (again, module)))
        assert "fsdp" in again.blocks[1].kernel[...].sharding.spec
    with pytest.raises(NlmError, match="module=Own"):
        nlm_jax.load(folder)


def test_a_module_of_ones_own_keeps_its_labels_and_merges_its_updates(tmp_path):
    module = with_low_rank(Own(rngs=nnx.Rngs(0)), "blocks.0.kernel")
    spec = saved(module, tmp_path / "own", "classify", ("no", "yes"))
    assert (spec.config.task, spec.config.labels) == ("classify", ("no", "yes"))
    leaf = split_parameters(module)[1]["blocks.0.kernel"]
    again = hub.load_into(spec, module, make_mesh(data=1))
    assert_allclose(again.blocks[0].kernel[...], leaf.base + leaf.a @ leaf.b, atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"width": 4}, r"blocks.0.bias of shape \(4,\)"),
        ({"layers": 3}, "module has blocks.2.bias"),
        ({"layers": 1}, "blocks.1.kernel, but the module does not"),
    ],
)
def test_a_module_with_other_names_or_shapes_is_refused(changes, message, tmp_path):
    spec = saved(Own(rngs=nnx.Rngs(0)), tmp_path / "own", "lm")
    with pytest.raises(NlmError, match=message):
        hub.load_into(spec, Own(**changes, rngs=nnx.Rngs(0)), make_mesh(data=1))


@pytest.mark.parametrize("changes", [{"layers": 1}, {"layers": 3}, {"biases": False}])
def test_a_library_module_of_another_shape_is_refused(changes, tiny_bert):
    spec = hub.open_model(str(tiny_bert))
    module = nnx.eval_shape(lambda: Encoder(spec.network_config(**changes), rngs=nnx.Rngs(0)))
    with pytest.raises(NlmError, match="does not"):
        hub.load_into(spec, module, make_mesh(data=1))


@pytest.mark.peer
@pytest.mark.parametrize(("kind", "head"), [("gpt2", None), ("xlm-roberta", "classify")])
def test_peft_and_we_open_an_adapter_that_no_run_made(kind, head, tmp_path):
    import peft

    base = peers.write_folder(kind, tmp_path / "base")
    labels = ("a", "b") if head else None
    model = nlm_jax.load(base, head=head, labels=labels, settings=ONE_DEVICE)
    module = with_low_rank(model.module, "query.kernel", "down.kernel")
    spec = hub.spec_of(module, model.tokenizer, model.task, model.labels)
    hub.save_adapter(spec, module, adapter := tmp_path / "adapter", hub.open_model(str(base)))
    assert {path.name for path in tmp_path.iterdir()} == {"base", "adapter"}

    expected = ours(module, model.task)
    adapted = peft.PeftModel.from_pretrained(
        peers.auto_class(kind, head).from_pretrained(base), adapter
    )
    assert_allclose(theirs(adapted, model.task), expected, atol=2e-4)
    again = nlm_jax.load(adapter, settings=ONE_DEVICE)
    assert_allclose(ours(again.module, model.task), expected, atol=2e-4)
    assert again.labels == model.labels


def test_an_adapter_needs_updates_that_fit_its_base(tmp_path):
    module = helpers.random_model("gpt2")
    base = saved(module, tmp_path / "base", "lm")
    wider = Decoder(base.network_config(width=32), rngs=nnx.Rngs(0))
    for other, message in (
        (module, "no LowRank"),
        (with_low_rank(wider, "up.kernel"), "up.kernel"),
    ):
        with pytest.raises(NlmError, match=message):
            hub.save_adapter(hub.spec_of(other, TOKENIZER, "lm"), other, tmp_path / "a", base)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_an_adapter_is_refused_over_a_base_with_other_weights(precision, tmp_path):
    module = helpers.random_model("gpt2")
    saved(module, base := tmp_path / "base", "lm")
    saved(jax.tree.map(lambda array: 1.05 * array, module), other := tmp_path / "other", "lm")
    model = nlm_jax.load(base, precision=precision, settings=ONE_DEVICE)
    tuned = model.with_module(with_low_rank(model.module, "value.kernel"))
    with pytest.raises(NlmError, match=r"frozen .*value.kernel is not that of .*other"):
        tuned.save_adapter(tmp_path / "adapter", base=other)
    assert not (tmp_path / "adapter").exists()
    tuned.save_adapter(tmp_path / "adapter", base=base)


@pytest.mark.peer
@pytest.mark.parametrize("kind", ["gemma3_text", "modernbert", "qwen3_moe", "t5"])
def test_a_base_is_recognised_however_its_matrices_are_stored(kind, tmp_path):
    base = hub.open_model(str(peers.write_folder(kind, tmp_path / "base")))
    build = hub.build_encoder if base.config.family == "encoder" else hub.build_generator
    module = with_low_rank(build(base, base.network, make_mesh(data=1)), "up.kernel")
    # The encoder is built without the head for masks that its folder has.
    headless = dataclasses.replace(base, config=base.config.with_head("", ()))
    hub.save_adapter(headless if kind == "modernbert" else base, module, tmp_path / "adapter", base)
    assert hub.open_model(str(tmp_path / "adapter")).weights.adapter


def test_an_adapter_keeps_a_head_that_load_put_on(tiny_bert, tmp_path):
    model = nlm_jax.load(tiny_bert, head="classify", labels=("a", "b"), settings=ONE_DEVICE)
    tuned = model.with_module(with_low_rank(model.module, "query.kernel"))
    tuned.save_adapter(tmp_path / "adapter")
    again = nlm_jax.load(tmp_path / "adapter", settings=ONE_DEVICE)
    assert (again.task, again.labels) == ("classify", ("a", "b"))
    assert_allclose(ours(again.module, "classify"), ours(tuned.module, "classify"), atol=2e-4)
