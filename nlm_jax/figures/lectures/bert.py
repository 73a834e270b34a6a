"""How BERT is trained, how it is fine-tuned, and the vectors that it gives."""

import dataclasses
from typing import Any

import numpy as np
from scipy.special import softmax

from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.errors import NlmError
from nlm_jax.figures.boxes import (
    END,
    START,
    Box,
    column,
    framed,
    grid,
    narrowed,
    overlay,
    row,
    spaced,
)
from nlm_jax.figures.drawing import Sheet, from_frame
from nlm_jax.figures.lectures.subjects import (
    BERT,
    DIAGRAM,
    MOST_TOKENS,
    check_known,
    config_of,
    name_of,
    numbers_of,
    opened,
    own_attention,
    place_of,
    sizes_of,
    words_of,
)
from nlm_jax.figures.roles import ALIKE, ATTENTION, MARK, OUTPUT, PLAIN, POSITION, TOKEN
from nlm_jax.figures.shapes import LINE, bar, block, chip, matrix, part, signed
from nlm_jax.figures.text import aside, label, paragraph, shown, titled
from nlm_jax.figures.wires import Wire, rightwards, wired

BANKS = (
    "She keeps all her money in a bank.",
    "He asked the bank for a loan.",
    "The bank raised its interest rates.",
    "We fished from the bank of the river.",
    "Reeds grow along the bank of the stream.",
    "The boat drifted to the muddy bank.",
    "She prefers to sit on a bank and relax.",
)
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MASKED_SHARE = 0.15


def text_classification(text: str = "This movie is great", model: Any = SENTIMENT) -> Sheet:
    """From tokens to a matrix to the probability of each class."""
    loaded = opened(model)
    if loaded.task != "classify":
        raise NlmError(f"{name_of(model)} is not a classifier.\nGive one, such as {SENTIMENT}.")
    tokens = own_attention(loaded, text).key_tokens
    vectors = loaded.embed(text, settings={"embed.pooling": "none", "embed.layer": 0})
    down = float(np.clip(300 / len(tokens), LINE, 36))
    x = row(spaced(map(label, tokens), down), signed(vectors[:, :8], ATTENTION, (20, down)), gap=8)
    scores = dict(sorted(loaded(text)["scores"].items(), key=lambda item: -item[1])[:4])
    classes = [[label(name), bar(p, OUTPUT, 90), label(shown(p, 3))] for name, p in scores.items()]
    parts = (
        x,
        part("neural\nnetwork", ATTENTION),
        part("linear,\nsoftmax", OUTPUT),
        grid(classes, (8, 10), END),
    )
    key = aside(
        f"A row is the start of one token's vector, which has {vectors.shape[1]:,} numbers."
    )
    return Sheet(
        "A classifier reads a text as a matrix of token vectors",
        column(rightwards(*parts, gap=36), key, gap=26),
        {"tokens": tokens, "scores": scores},
        f"The vectors and the probabilities are those of {name_of(model)}.",
        origin=numbers_of(model),
    )


def bert_architecture(
    text: str = "this movie is great", pair: str = "I loved it", model: Any = "bert-base"
) -> Sheet:
    """BERT's three embeddings, and its stack."""
    config = config_of(model, TransformerConfig, "encoder")
    first, second = ["[CLS]", *words_of(text), "[SEP]"], [*words_of(pair), "[SEP]"]
    tokens = first + second
    widths = [max(chip(token).width, 44) for token in tokens]
    kinds = {
        "token": (tokens, TOKEN),
        "+ segment": (["A"] * len(first) + ["B"] * len(second), ALIKE[1]),
        "+ position": ([str(n) for n in range(len(tokens))], POSITION),
    }
    rows = [
        row(*(chip(name, colour, w) for name, w in zip(names, widths, strict=True)), gap=6)
        for names, colour in kinds.values()
    ]
    sizes = f"{config.layers} blocks, {config.heads} heads, width {config.width:,}"
    encoder = framed(
        column(label("Transformer encoder"), aside(sizes), gap=0), ATTENTION, rows[0].width, 24
    )
    outputs = [block(1, 3, TOKEN, side=14) for _ in tokens]
    inlets, outlets, sums = ([Box(w) for w in widths] for _ in range(3))
    top = row(*(overlay(box, Box(w)) for box, w in zip(outputs, widths, strict=True)), gap=6)
    stack = column(
        top,
        Box(0, 30),
        row(*outlets, gap=6),
        encoder,
        row(*inlets, gap=6),
        Box(0, 30),
        row(*sums, gap=6),
        gap=0,
    )
    cells = [[from_frame(4, box) for box in (Box(), stack)]]
    cells += [
        [from_frame(n, box) for box in (label(name), own)]
        for n, (name, own) in enumerate(zip(kinds, rows, strict=True), 1)
    ]
    return Sheet(
        "The encoder gives every token a vector in context",
        wired(grid(cells, (14, 8), [END, START]), map(Wire, sums + outlets, inlets + outputs)),
        dataclasses.asdict(config),
        f"From the config of {name_of(model)}. Each box of the lowest three rows stands for a "
        "learned vector, and a column's three are added. Each word stands for one token here.",
        [
            "BERT reads one text or two, between special tokens",
            "A segment embedding says which text a token is in",
            "A learned position embedding is added too",
        ],
        sizes_of(model),
    )


def bert_pre_training(
    text: str = "the film was very funny .",
    pair: str = "we all laughed at the end .",
    model: Any = BERT,
) -> Sheet:
    """BERT's two objectives, with its own answers."""
    loaded = opened(model)
    if loaded.task != "mlm":
        raise NlmError(f"{name_of(model)} cannot fill masks.\nGive one that can, such as {BERT}.")
    check_known(loaded, text, pair)
    tokenizer, batch = loaded.tokenizer, loaded.tokenizer.batch([text], [pair])
    ids = batch["ids"][0]
    if len(ids) > MOST_TOKENS:
        raise NlmError(f"The texts have {len(ids)} tokens.\nThe figure has room for {MOST_TOKENS}.")
    ordinary = np.flatnonzero(~np.isin(ids, tokenizer.special_ids))
    count = max(1, round(MASKED_SHARE * len(ordinary)))
    # The longest token of each stretch is the likeliest to be worth guessing.
    sizes = np.array([len(token) for token in tokenizer.tokens(ids)])
    hidden = np.array([some[sizes[some].argmax()] for some in np.array_split(ordinary, count)])
    true = tokenizer.labels(ids[hidden])
    ids[hidden] = tokenizer.mask_id
    words, orders = loaded.module(**batch, masked=hidden[None])
    fills = []
    heads = {}
    for at, word, p in zip(hidden.tolist(), true, softmax(np.asarray(words[0]), -1), strict=True):
        best = np.argsort(-p)[:3]
        fills.append(
            {"true": word, "tokens": tokenizer.labels(best.tolist()), "probabilities": p[best]}
        )
        heads[at] = _answers(f"true: {word}", dict(zip(fills[-1]["tokens"], p[best], strict=True)))
    if orders is not None:
        follows = softmax(np.ravel(orders))
        heads[0] = _answers("does B follow A?", {"yes": follows[0], "no": follows[1]})
    tokens = tokenizer.labels(ids)
    key = aside(
        f"Text A ends at the first separator. {count} of {len(ordinary)} tokens are hidden: about "
        "15%."
    )
    return Sheet(
        "BERT predicts hidden tokens, and whether B follows A"
        if orders is not None
        else "The model predicts hidden tokens from both sides",
        column(_bert(tokens, heads, gap=36, pad=3), key, gap=18),
        {"tokens": tokens, "fills": fills},
        f"The probabilities are those of {name_of(model)}. The slide has all the chosen tokens "
        "masked, but in training 80% of them are; 10% become a random token, and 10% stay.",
        origin=numbers_of(model),
    )


def bert_fine_tuning(model: Any = "bert-base") -> Sheet:
    """BERT's four shapes of fine-tuning."""
    config = config_of(model, TransformerConfig, "encoder")
    shapes = {
        "a pair: MNLI, QQP, MRPC": ("[CLS] it rains [SEP] it's wet", {0: "entails"}),
        "one text: SST-2, CoLA": ("[CLS] this movie is great", {0: "positive"}),
        "an answer: SQuAD": ("[CLS] where? [SEP] in New York", {4: "start", 5: "end"}),
        "tags: CoNLL-2003": ("[CLS] Einstein left Munich", {1: "B-PER", 2: "O", 3: "B-LOC"}),
    }
    panels = [
        titled(title, _bert(text.split(), {at: chip(name, OUTPUT) for at, name in heads.items()}))
        for title, (text, heads) in shapes.items()
    ]
    return Sheet(
        "One pretrained encoder, and a small head for each task",
        grid([panels[:2], panels[2:]], (60, 36)),
        dataclasses.asdict(config),
        f"Each orange box is a linear layer on {config.width:,} numbers, the width of "
        f"{name_of(model)}, and only those start from random weights. The closing [SEP] is left "
        "out.",
        origin=DIAGRAM,
    )


def contextual_vectors(
    text: tuple[str, ...] = BANKS, model: Any = BERT, word: str = "bank"
) -> Sheet:
    """The vector of "bank", in different sentences."""
    loaded = opened(model)
    found = {}
    check_known(loaded, " ".join(text))
    places = [place_of(loaded, sentence, word) for sentence in text]
    for name, layer in {"embeddings": 0, "last layer": -1}.items():
        tokens = loaded.embed(text, settings={"embed.pooling": "none", "embed.layer": layer})
        vectors = np.array([own[at] for own, at in zip(tokens, places, strict=True)])
        units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        found[name] = units @ units.T
    numbered = [str(number) for number in range(1, len(text) + 1)]
    sentences = [paragraph(own, 440) for own in text]
    down = max(min(48, 300 / len(text)), *(own.height for own in sentences))
    cosines = found["last layer"]
    span = float(cosines.min()) - 0.05, 1.15
    heading = f'cosine of two "{word}" vectors'
    shades = matrix(cosines, TOKEN, heading, numbered, numbered, span=span, cell=(56, down))
    note = (
        f"The vectors are those of the word's first token, in the last layer of {name_of(model)}. "
        "In word2vec every cosine would be 1."
    )
    body = row(spaced(sentences, down), shades, align=END)
    if text == BANKS and model == BERT:
        lesson = "The last sentence gives BERT too little to go on: it is close to neither group."
        body = column(body, aside(lesson), gap=14)
    return Sheet(
        f'Each sentence gives "{word}" its own vector'
        if len(text) > 1 and np.triu(cosines, 1).max() < 0.995
        else f'How alike the vectors of "{word}" are',
        body,
        {"sentences": text, "cosines": found},
        note,
        origin=numbers_of(model),
    )


def _answers(heading: str, probabilities: dict[str, float]) -> Box:
    lines = [[label(name), label(shown(p))] for name, p in probabilities.items()]
    return titled(aside(heading), framed(grid(lines, (12, 2), [START, END]), OUTPUT, fill=0.12))


def _bert(tokens: list[str], heads: dict[int, Box], gap: float = 22, pad: float = 6) -> Box:
    """Draw tokens under the encoder, and heads above it. A head may reach over its neighbours."""
    colours = {"[MASK]": MARK, "<mask>": MARK, "[CLS]": PLAIN, "[SEP]": PLAIN}
    inputs = [framed(label(token), colours.get(token, TOKEN), pad=pad) for token in tokens]
    is_crowded = any(at + 1 in heads for at in heads)
    widths = [
        max(box.width, heads[at].width if is_crowded and at in heads else 0)
        for at, box in enumerate(inputs)
    ]

    def spread(boxes: list[Box]) -> Box:
        return row(*map(narrowed, boxes, widths), gap=pad, align=END)

    above, below = ([Box() for _ in tokens] for _ in range(2))
    encoder = part("BERT", ATTENTION, width=spread(inputs).width)
    middle = column(spread(above), encoder, spread(below), gap=0)
    wires = [Wire(*ends) for ends in zip(inputs, below, strict=True)]
    wires += [Wire(above[at], head) for at, head in heads.items()]
    outputs = [heads.get(at, Box()) for at in range(len(tokens))]
    margin = Box(max(0, outputs[0].width - widths[0]) / 2)
    return row(
        margin, wired(column(spread(outputs), middle, spread(inputs), gap=gap), wires), gap=0
    )
