"""Word vectors: training them, asking them, and their text format."""

import json
import random

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nlm_jax
from nlm_jax import NlmError
from nlm_jax.config.run import OptimConfig
from nlm_jax.data.batching.token_cache import cached_tokens
from nlm_jax.models import Word2VecConfig
from nlm_jax.parameters import split_parameters
from nlm_jax.runtime.sharding import make_mesh, replicated
from nlm_jax.tasks import word2vec
from nlm_jax.tasks.word2vec.objective import Lines, Objective, Sampling
from nlm_jax.tasks.word2vec.word_space import WordSpace
from nlm_jax.training.config import TrainerConfig
from nlm_jax.training.interface import SparseLoss
from nlm_jax.training.partition import Partition
from nlm_jax.training.sparse_step import SparseStep
from tests import helpers

TOPICS = [
    ["cat", "dog", "cow", "hen"],
    ["red", "blue", "pink", "grey"],
    ["one", "two", "six", "ten"],
]
SETTINGS = {"model.width": 16, "train.subsample": 0, "train.steps": 150, "mesh.data": 1}
ONE_STEP = TrainerConfig(steps=1, optim=OptimConfig(lr=1))
ROYALS = "king 1 1 0\nqueen 1 -1 0\nman 0 1 0.1\nwoman 0 -1 0.1\nwell-known 0 0 1\n"


@pytest.fixture(scope="module")
def topics(tmp_path_factory):
    draws, path = random.Random(0), tmp_path_factory.mktemp("topics") / "topics.txt"
    lines = (" ".join(draws.choices(draws.choice(TOPICS), k=6)).title() for _ in range(400))
    path.write_text("\n".join(["a zebra", *lines]))
    return path


@pytest.fixture(scope="module")
def vectors(topics):
    nlm_jax.train("word2vec", data=topics, out=topics.with_name("run"), settings=SETTINGS)
    return topics.with_name("run")


@pytest.fixture
def royals(tmp_path):
    (tmp_path / "royals.txt").write_text(ROYALS)
    return tmp_path / "royals.txt"


def test_words_that_share_lines_become_neighbours(vectors, topics, tmp_path):
    cbow = nlm_jax.train("word2vec", model="cbow", data=topics, out=tmp_path, settings=SETTINGS)
    for model in (nlm_jax.load(vectors), cbow):
        for word, *others in TOPICS:
            assert {near["word"] for near in model(word)["neighbours"][:3]} == set(others)
        assert model.results["loss"] < model.results["baseline"]["loss"] - 0.3
    with pytest.raises(NlmError, match="'zebra' is not among the 12 words"):
        cbow("zebra")


@pytest.mark.parametrize("objective", ["skip-gram", "cbow"])
def test_a_batch_holds_each_pair_in_reach_once_whatever_row_it_is_in(objective):
    draws, window = np.random.RandomState(0), 3
    documents = [draws.randint(1, 9, size).tolist() for size in (40, 2, 30, 1)]
    tokens = cached_tokens(["pairs"], ((ids, True) for ids in documents), 9)
    batch = Lines(tokens, Sampling(np.ones(9), 0, window)).batch(np.arange(3), draws, 1)
    words, predicted = draws.normal(size=(2, 9, 4))
    task = Objective(Word2VecConfig(objective=objective, window=window), negatives=2)
    ids = task.rows_read(batch)
    rows = {"encoder.words": words[ids["encoder.words"]], "predicted": predicted[ids["predicted"]]}

    expected, place, reaches = [], 0, batch["reach"][:, window:-window].ravel()
    for line in documents[:3]:
        for at, word in enumerate(line):
            reach, noise = reaches[place], predicted[batch["noise"][place // 32]]
            near, place = line[max(0, at - reach) : at] + line[at + 1 : at + 1 + reach], place + 1
            pairs = [(words[word], other) for other in near]
            for v, true in [(words[near].mean(0), word)] if objective == "cbow" else pairs:
                mistaken = np.logaddexp(0, noise @ v).mean()
                expected.append(np.logaddexp(0, -v @ predicted[true]) + 2 * mistaken)
    assert_allclose(jax.jit(task.loss_of_rows)(rows, batch), (sum(expected), len(expected)), 1e-5)


def test_subsampling_and_noise_follow_mikolovs_formulas():
    counts = np.array([0, 9000, 900, 100])
    tokens = cached_tokens(["shares"], [(np.arange(4).repeat(counts).tolist(), True)], 4)
    lines = Lines(tokens, Sampling(counts, 0.01, 1))
    chosen, draws = np.arange(len(lines.sizes)), np.random.RandomState(0)
    batch = lines.batch(chosen, draws, 400)
    kept = np.bincount(batch["ids"][:, 1:-1].ravel())[1:] / counts[1:]
    assert_allclose(kept, [(1 / 90) ** 0.5 + 1 / 90, 1 / 3 + 1 / 9, 1], rtol=0.1)
    drawn = np.bincount(batch["noise"].ravel()) / batch["noise"].size
    assert_allclose(drawn, counts**0.75 / (counts**0.75).sum(), atol=0.01)


def test_a_step_holds_no_array_of_the_vocabularys_size(topics):
    plan = helpers.planned("word2vec", SETTINGS | {"data.train": topics})
    assert plan.summary()["parameters"] == 2 * 16 * 16
    plan = plan.on(jax.devices())
    graph, outlines = split_parameters(plan.module)
    tables = {name: outline.update(shape=(10**6, 16)) for name, outline in outlines.items()}
    step = SparseStep(Partition(graph, tables, {}, {}), plan.loss, ONE_STEP, plan.mesh)
    memory = step.trace(plan.batch).lower().compile().memory_analysis()
    assert memory.temp_size_in_bytes < 10**6 < 128 * 10**6 < memory.alias_size_in_bytes


def test_a_row_gets_the_sum_of_its_gradients_but_moves_no_farther_than_the_clip():
    loss = SparseLoss(
        rows_read=lambda batch: {"table": batch["ids"]},
        of_rows=lambda rows, batch: (-(rows["table"] * batch["pull"]).sum(), 1.0),
    )
    mesh = make_mesh(1)
    tables = {"table": jax.device_put(np.zeros((3, 2), np.float32), replicated(mesh))}
    pull = np.array([[0.1, 0], [0, 0.2], [3, 0], [1, 0]], np.float32)
    batch = {"ids": np.array([0, 0, 2, 2]), "pull": pull}
    step = SparseStep(Partition(None, tables, {}, {}), loss, ONE_STEP, mesh)
    step.compile(batch)
    state = step.initial_state(tables)
    for steps in (1, 2):
        state, _ = step(state, batch, 0)
        assert_allclose(
            state.parameters["table"], steps * np.array([[0.1, 0.2], [0, 0], [1, 0]]), 1e-6
        )


@pytest.mark.slow
def test_a_mesh_gives_one_devices_vectors(vectors, topics, tmp_path):
    mesh = {"mesh.data": 2, "mesh.tensor": 2}
    nlm_jax.train("word2vec", data=topics, out=tmp_path, settings=SETTINGS | mesh)
    one, split = (helpers.saved_weights(run)["encoder.words"] for run in (vectors, tmp_path))
    assert_allclose(split, one, atol=1e-3)


def test_a_file_of_vectors_answers_analogies_and_embeds_its_known_words(royals):
    queries = "King - man + woman", "king-man+woman", "well-known"
    found = helpers.json_lines(helpers.nlm("predict", royals, *queries, "--json").stdout)
    assert [row["neighbours"][0]["word"] for row in found] == ["queen", "queen", "man"]
    assert "Did you mean queen?" in helpers.nlm("predict", royals, "quen").stderr
    model = nlm_jax.load(royals)
    assert model("king \N{MINUS SIGN} man") == model("king -man")
    for query, message in {"king-man": "put spaces around", "man - man": "cancel out"}.items():
        with pytest.raises(NlmError, match=message):
            model(query)
    assert_allclose(model.embed("the King and queen"), [1, 0, 0])
    with pytest.raises(NlmError, match="Text 2, 'a pawn', has no word"):
        model.embed(["king", "a pawn"])


def test_a_model_indexes_its_words_once_and_a_copy_with_other_vectors_anew(royals, monkeypatch):
    made = []
    monkeypatch.setattr(word2vec, "WordSpace", lambda *some: made.append(1) or WordSpace(*some))
    model = nlm_jax.load(royals)
    before = model("king")
    other = model.with_module(jax.tree.map(abs, model.module))
    assert other("king")["neighbours"][0] == {"word": "queen", "score": pytest.approx(1)}
    assert model("king") == before != other("king")
    assert len(made) == 2


def test_sets_are_scored_on_the_rows_that_have_vectors(royals, tmp_path):
    (pairs := tmp_path / "pairs.csv").write_text(
        "Word 1,Word 2,Human\nking,man,3\nking,queen,2\nman,woman,1\nking,pawn,5\n"
    )
    (analogies := tmp_path / "analogies.txt").write_text(
        ": royal\nman woman king queen\nman woman king well-known\nman woman boy girl\n"
    )
    model = nlm_jax.load(royals)
    assert model.evaluate(pairs) == {"spearman": pytest.approx(1), "rows": 3, "unknown": 1}
    assert model.evaluate(analogies) == {"accuracy": 0.5, "rows": 2, "unknown": 1}
    analogies.write_text("man woman king queen\nman woman\n")
    with pytest.raises(NlmError, match="line 2: it is neither"):
        model.evaluate(analogies)


def test_an_analogy_ignores_letter_case_in_a_file_with_tabs_and_spaced_words(royals, tmp_path):
    royals.write_text(ROYALS + "King\t1\t-0.4\t0\nQUEEN 1 -0.5 0\n. . . 0 0 -1\n")
    (tmp_path / "analogies.txt").write_text("man woman king queen\n")
    assert nlm_jax.load(royals).evaluate(tmp_path / "analogies.txt")["accuracy"] == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("9 3\n" + ROYALS, "has 5 word vector.*should have 9"),
        (ROYALS + "pawn 1 0\n", "line 6"),
        (ROYALS + "pawn 1 0 0 0\n", "line 6"),
        ("<s> 1 0\n</s> 0 1\n", "has 0 word vector"),
    ],
)
def test_a_damaged_file_of_vectors_is_refused(royals, text, message):
    royals.write_text(text)
    with pytest.raises(NlmError, match=message):
        nlm_jax.load(royals)


@pytest.mark.peer
def test_gensim_reads_our_vectors_and_we_read_its(vectors, tmp_path):
    from gensim.models import KeyedVectors

    ours, theirs = (
        nlm_jax.load(vectors),
        KeyedVectors.load_word2vec_format(vectors / "model/vectors.txt"),
    )
    assert_array_equal(theirs["cat"], ours.embed("cat"))
    expected = theirs.most_similar(["cat", "red"], ["six"])
    theirs.save_word2vec_format(tmp_path / "theirs.txt")
    for model in (ours, nlm_jax.load(tmp_path / "theirs.txt")):
        found = {near["word"]: near["score"] for near in model("cat + red - six")["neighbours"]}
        assert found == pytest.approx(dict(expected), abs=1e-5)


def test_a_classifier_over_frozen_vectors_knows_words_that_it_never_saw(vectors, tmp_path):
    rows = [(word, name) for name, words in zip("abc", TOPICS, strict=True) for word in words[:3]]
    data = helpers.write_csv(tmp_path / "words.csv", [("text", "label"), *rows * 4])
    settings = {"train.freeze": True, "data.eval_share": 0, "train.steps": 60, "optim.lr": 0.02}
    model = helpers.train(vectors, data, tmp_path / "run", settings)
    assert [row["label"] for row in model(["hen", "grey", "ten zebra"])] == ["a", "b", "c"]
    assert model("hen zebra zebra")["scores"] == pytest.approx(model("hen")["scores"])
    assert (
        json.loads((tmp_path / "run/model/config.json").read_text())["model_type"] == "nlm-word2vec"
    )
