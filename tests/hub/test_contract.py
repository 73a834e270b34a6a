"""What holds for every architecture, on a tiny random model that Transformers has made.

The cases come from the table of architectures, so a new one is tested as soon as it is there.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import nlm_jax
from nlm_jax.hub.architectures import PUBLISHED
from nlm_jax.hub.architectures.heads import HEADS
from nlm_jax.ops import cross_entropy, segment_positions
from nlm_jax.parameters import split_parameters
from tests import helpers
from tests.hub import peers

pytestmark = pytest.mark.peer
ONE_DEVICE = {"mesh.data": 1}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FIRST = {"original_max_position_embeddings": 32, "rope_theta": 50.0}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 4.0], "long_factor": [2.0] * 3}
# Other forms that an architecture's published models take.
FORMS = {
    "llama 3": {"rope_parameters": LLAMA_3 | FIRST, "tie_word_embeddings": True},
    "qwen3 with YaRN": {
        "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "beta_fast": 4} | FIRST
    },
    "phi3 with LongRoPE": {"rope_parameters": LONG_ROPE | FIRST, "max_position_embeddings": 128}
    | {"head_dim": 6, "partial_rotary_factor": 1.0, "original_max_position_embeddings": 32},
    "t5 1.1": {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "deberta-v2 with absolute positions": {"position_biased_input": True, "type_vocab_size": 2},
    "modernbert with biases": dict.fromkeys(
        ("attention_bias", "norm_bias", "classifier_bias"), True
    ),
}
CASES = [*PUBLISHED, *FORMS]
WITH_HEADS = [
    (kind, task)
    for kind, table in PUBLISHED.items()
    for task in (table.under_a_head() if table.classifier else table).heads
    if task not in ("mlm", "regress")
]
LENGTHS = (23, 9)
PADDED = np.where(
    np.arange(23) < np.c_[[*LENGTHS]], np.random.default_rng(0).integers(6, 40, (2, 23)), 1
)
MASK = (np.arange(23) < np.c_[[*LENGTHS]]).astype(np.int32)
REAL = MASK == 1
PACKED = np.r_[PADDED[REAL], 1, 1][None]
SEGMENTS = np.repeat([1, 2, 0], [*LENGTHS, 2])[None]


class Case(NamedTuple):
    kind: str
    folder: object
    ours: nlm_jax.Model


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    @functools.cache
    def case(name):
        kind, folder = name.split()[0], tmp_path_factory.mktemp("peer")
        peers.write_folder(kind, folder, **FORMS.get(name, {}))
        return Case(kind, folder, nlm_jax.load(folder, settings=ONE_DEVICE))

    return case


def their_outputs(kind, model, ids=PADDED, mask=MASK):
    import torch

    inputs = {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(mask)}
    if peers.has_source(kind) and model.can_generate():
        inputs["decoder_input_ids"] = inputs["input_ids"]
    with torch.no_grad():
        return model(**inputs, output_hidden_states=True)


def logits_of(module, ids, segments):
    if hasattr(module, "word_head"):
        return module.word_head(module.encoder(ids, segments), module.encoder.embeddings)
    return module(
        *([ids, ids, segments, segments] if hasattr(module, "decoder") else [ids, segments])
    )


@nnx.jit
def states_and_logits(module, ids, segments):
    """The input of each block of the first stack, and the logits."""
    body = module.encoder if hasattr(module, "word_head") else module
    x = body.embeddings(ids, segment_positions(segments))
    stack = body.stack if hasattr(body, "stack") else body.encoder
    outputs = nlm_jax.capture(stack, "residual")(x, segments)[1]["residual"]
    return [x, *outputs[:-1]], logits_of(module, ids, segments)


def assert_close(found, expected):
    assert_allclose(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", CASES)
def test_hidden_states_and_logits_are_transformers_padded_and_packed(name, cases):
    kind, folder, ours = cases(name)
    expected = their_outputs(kind, peers.opened(kind, folder))
    layers = expected.get("hidden_states") or expected.encoder_hidden_states
    for ids, segments in (PADDED, MASK), (PACKED, SEGMENTS):
        states, logits = states_and_logits(ours.module, ids, segments)
        assert len(states) == len(layers) - 1 == 3
        for found, hidden in zip(states, layers, strict=False):
            assert_close(found[segments > 0], hidden[REAL])
        assert_close(logits[segments > 0], expected.logits[REAL])


@pytest.mark.parametrize("name", CASES)
def test_the_saved_folder_gives_transformers_the_same_logits_and_tokens(name, cases, tmp_path):
    import transformers

    kind, folder, ours = cases(name)
    ours.save(tmp_path / "saved")
    before, after = (
        their_outputs(kind, peers.opened(kind, f)) for f in (folder, tmp_path / "saved")
    )
    assert_close(after.logits[REAL], before.logits[REAL])
    again = nlm_jax.load(tmp_path / "saved", settings=ONE_DEVICE)
    assert_close(states_and_logits(again.module, PADDED, MASK)[1][REAL], before.logits[REAL])
    texts = "The film was  great.\n", "a dull café"
    for path in folder, tmp_path / "saved":
        theirs = transformers.AutoTokenizer.from_pretrained(path)
        assert (
            ours.tokenizer.encode(texts[0])
            == again.tokenizer.encode(texts[0])
            == theirs.encode(texts[0])
        )
        assert kind == "marian" or ours.tokenizer.encode(*texts) == theirs.encode(*texts)


@nnx.jit
def step_by_step(module, prompts, segments, following):
    first, cache, source = module.start(prompts, segments, following.shape[1] + 1)

    def step(cache, tokens):
        logits, cache = module.step(tokens, cache, source)
        return cache, logits

    return jax.lax.scan(step, cache, jax.numpy.vstack([first, following.T]))[1].swapaxes(0, 1)


@pytest.mark.parametrize("name", [name for name in CASES if name.split()[0] in peers.GENERATORS])
def test_cached_steps_give_the_logits_of_the_whole_text(name, cases):
    import torch

    kind, folder, ours = cases(name)
    prompts, segments, following = (
        PADDED[:, ::-1],
        MASK[:, ::-1],
        PADDED[:, :7],
    )  # padded on the left
    found, theirs = (
        step_by_step(ours.module, prompts, segments, following),
        peers.opened(kind, folder),
    )
    for row, length in enumerate(LENGTHS):
        prompt, rest = prompts[row, -length:].tolist(), following[row].tolist()
        inputs = {"input_ids": prompt + rest}
        if peers.has_source(kind):
            start = theirs.config.decoder_start_token_id
            inputs = {"input_ids": prompt, "decoder_input_ids": [start, *rest]}
        with torch.no_grad():
            whole = theirs(**{k: torch.tensor([v]) for k, v in inputs.items()}, use_cache=False)
        assert_close(found[row], whole.logits[0, -8:])


@pytest.mark.parametrize("kind", PUBLISHED)
def test_a_sharded_step_is_one_devices(kind, cases):
    def loss(module, batch, key):
        logits = logits_of(module, batch["ids"], batch["segments"])
        return (cross_entropy(logits, batch["ids"]) * batch["segments"]).mean()

    module, batch = cases(kind).ours.module, {"ids": PADDED, "segments": MASK}
    alone, sharded = (
        split_parameters(
            nlm_jax.fit(
                module, loss, lambda step: batch, optimizer=optax.sgd(0.1), steps=1, settings=mesh
            )
        )[1]
        for mesh in (ONE_DEVICE, {"mesh.fsdp": 2, "mesh.tensor": 2})
    )
    before = split_parameters(module)[1]
    for name, array in sharded.items():
        assert_allclose(array, alone[name], atol=2e-5, rtol=1e-5, err_msg=name)
        if ".blocks." in name and name.endswith("kernel") and "router" not in name:
            assert array.addressable_shards[0].data.size == array.size / 4, name
            assert np.abs(np.subtract(*jax.device_get((array, before[name])))).max() > 1e-4, name


@pytest.mark.parametrize(("kind", "task"), WITH_HEADS)
def test_each_head_gives_transformers_logits_and_goes_back_to_it(kind, task, tmp_path):
    import torch

    theirs = peers.opened(kind, peers.write_folder(kind, tmp_path, task), task)
    ids = PADDED.copy()  # An encoder-decoder's head reads at the end token.
    ids[[0, 1], np.subtract(LENGTHS, 1)] = theirs.config.eos_token_id
    ids[~REAL] = theirs.config.pad_token_id

    def their_logits(model):
        inputs = (ids[None], MASK[None]) if task == "choose" else (ids, MASK)
        found = their_outputs(kind, model, *inputs)
        if task == "answer":
            return torch.stack([found.start_logits, found.end_logits], -1)[REAL]
        return (
            found.logits.T
            if task == "choose"
            else found.logits[REAL]
            if task == "tag"
            else found.logits
        )

    ours, packed = nlm_jax.load(tmp_path, settings=ONE_DEVICE), np.r_[ids[REAL], 1, 1][None]
    assert ours.task == task
    if HEADS[task].reads_tokens:
        assert_close(helpers.run(ours.module, ids, MASK)[REAL], their_logits(theirs))
    else:
        starts = np.array([[0, LENGTHS[0]]])
        both = jax.jit(
            lambda: (ours.module(ids, MASK), ours.module(packed, SEGMENTS, starts=starts)[0])
        )
        assert_close(both(), [their_logits(theirs)] * 2)
    ours.save(tmp_path / "saved")
    again = peers.opened(kind, tmp_path / "saved", task)
    assert again.config.architectures == [type(again).__name__]
    assert_close(their_logits(again), their_logits(theirs))
