"""Results on stdout, and errors as short messages on stderr."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import typer

from nlm_jax import console
from nlm_jax.errors import NO_ROOM, Interrupted, NlmError, excerpt, explained, listing
from nlm_jax.files import to_json


def show(text: str = "", end: str = "\n") -> None:
    """Print what may hold a user's labels, or a model's words."""
    print(console.inert(text), end=end, flush=not end)


@contextmanager
def short_errors(debug: bool) -> Iterator[None]:
    try:
        yield
    except Interrupted as stop:
        console.last_words(str(stop))
        raise typer.Exit(stop.exit_code) from None
    except BrokenPipeError:
        raise  # Typer ends quietly on this, as `nlm ... | head` should
    except Exception as error:
        if debug:
            raise
        if isinstance(error, NlmError):
            _fail(str(error), error.exit_code)
        if isinstance(error, MemoryError):
            _fail("There is too little memory.\nGive a smaller file or model, or free some.", 1)
        if isinstance(error, OSError):
            _fail(explained(error), 1 if error.errno in NO_ROOM else 2)
        _fail(f"{type(error).__name__}: {error}\nRun again with --debug to see where.", 1)


def _fail(message: str, exit_code: int) -> NoReturn:
    console.last_words(f"Error: {message}")
    raise typer.Exit(exit_code)


def print_metrics(metrics: dict[str, Any], as_json: bool) -> None:
    if as_json:
        show(to_json(metrics))
        return
    if headline := metrics.get("headline"):
        sentence = "The {metric} is {value:.4g}, with a 95% interval of {low:.4g} to {high:.4g}."
        show(f"{sentence.format_map(headline)}\n{headline['basis']}\n")
    baselines = {"baseline": metrics.get("baseline", {})} | metrics.get("baselines", {})
    for name, value in metrics.items():
        if not isinstance(value, dict):
            shown = format(value, {int: ",", str: ""}.get(type(value), ".4g"))
            beside = ", ".join(
                f"{rival.replace('_', ' ')} {scores[name]:.4g}"
                for rival, scores in baselines.items()
                if name in scores
            )
            show(f"{name:<22} {shown:<10} {beside and f'({beside})'}".rstrip())


def printer(as_json: bool, output: Path | None) -> Callable[..., None] | None:
    """Results that go to a file are printed too only as JSON."""

    def printed(examples: Sequence[Sequence[str]], predictions: Sequence[dict[str, Any]]) -> None:
        try:
            print_predictions(examples, predictions, as_json)
            sys.stdout.flush()
        except BrokenPipeError:
            if not output:
                raise
            console.discard_output(sys.stdout)  # The file is still wanted.

    return printed if as_json or not output else None


def print_predictions(
    examples: Sequence[Sequence[str]], predictions: Sequence[dict[str, Any]], as_json: bool
) -> None:
    headed = any("\n" in prediction.get("text", "") for prediction in predictions)
    for texts, prediction in zip(examples, predictions, strict=True):
        if as_json:
            show(to_json(prediction))
        elif "text" in prediction:
            show(f"==> {_shown(texts)}\n" * headed + prediction["text"])
            if alignment := prediction.get("alignment"):
                show(_strongest_links(**alignment))
        elif "neighbours" in prediction:
            near = "  ".join(f"{n['word']} {n['score']:.2f}" for n in prediction["neighbours"])
            show(f"{_shown(texts)}: {near}")
        elif (vectors := prediction.get("embedding")) is not None:
            first = " ".join(f"{value:7.4f}" for value in vectors.ravel()[:4])
            show(f"{first} ... ({' x '.join(map(str, vectors.shape))})  {_shown(texts)}")
        elif "value" in prediction:
            show(f"{prediction['value']:.6g}  {_shown(texts)}")
        elif "entities" in prediction:
            show(f"{_entities(prediction['entities'])}  {_shown(texts)}")
        elif "answer" in prediction:
            show(f"{prediction['answer']!r}  {prediction['score']:.1%}  {_shown(texts)}")
        elif "fills" in prediction:
            show(_shown(texts))
            for fills in prediction["fills"]:
                show("  " + "  ".join(f"{fill['token']} {fill['score']:.1%}" for fill in fills))
        elif "labels" in prediction:
            labels = [f"{name} {prediction['scores'][name]:.0%}" for name in prediction["labels"]]
            show(f"{', '.join(labels) or '(none)'}  {_shown(texts)}")
        else:
            texts = (texts[0], prediction["choice"]) if "choice" in prediction else texts
            label, width = prediction["label"], max(map(len, prediction["scores"]))
            show(f"{label:<{width}}  {prediction['scores'][label]:6.1%}  {_shown(texts)}")


def print_stream(pieces: Iterable[str]) -> None:
    for piece in pieces:
        show(piece, end="")
    show()


def print_summary(description: str, summary: dict[str, Any], as_json: bool) -> None:
    if as_json:
        console.say(description)
        show(to_json(summary))
        return
    show(description)
    if summary["labels"]:
        show("Labels: " + listing((f"{label} {n:,}" for label, n in summary["labels"].items()), 50))
    show("First rows:")
    for row in summary["sample"]:
        texts = _shown([row[key] for key in ("text", "pair") if key in row])
        label = row["label"]
        if "choices" in row:
            label = f"{label}, {excerpt(row['choices'][int(label)])}"
        elif isinstance(label, list | tuple):
            is_tagged = any(isinstance(item, dict) for item in label)
            label = _entities(label) if is_tagged else ", ".join(label) or "(none)"
        show(f"  {texts}" if label is None else f"  {texts}  ->  {label}")


def _strongest_links(source: list[str], target: list[str], weights: list[list[float]]) -> str:
    rows = zip(target, weights, strict=True)
    return "\n".join(f"  {new:<16} {source[w.index(max(w))]} {max(w):.0%}" for new, w in rows)


def _entities(entities: Iterable[dict[str, Any]]) -> str:
    return ", ".join(f"{entity['label']} {entity['text']!r}" for entity in entities) or "(none)"


def _shown(texts: Sequence[str]) -> str:
    return "  ".join(excerpt(text, 80 // len(texts)) for text in texts)
