"""Results on stdout, and errors as short messages on stderr."""

import errno
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import typer

from nlm_jax import console
from nlm_jax.errors import Interrupted, NlmError, excerpt, listing
from nlm_jax.files import to_json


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
            full = error.errno == errno.ENOSPC
            _fail(f"{error}\nCheck the path, its permissions and the free space.", 1 if full else 2)
        _fail(f"{type(error).__name__}: {error}\nRun again with --debug to see where.", 1)


def _fail(message: str, exit_code: int) -> NoReturn:
    console.last_words(f"Error: {message}")
    raise typer.Exit(exit_code)


def print_metrics(metrics: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(to_json(metrics))
        return
    if headline := metrics.get("headline"):
        sentence = "The {metric} is {value:.4g}, with a 95% interval of {low:.4g} to {high:.4g}."
        print(sentence.format_map(headline), headline["basis"], "", sep="\n")
    baselines = {"baseline": metrics.get("baseline", {})} | metrics.get("baselines", {})
    for name, value in metrics.items():
        if not isinstance(value, dict):
            shown = format(value, {int: ",", str: ""}.get(type(value), ".4g"))
            beside = ", ".join(
                f"{rival.replace('_', ' ')} {scores[name]:.4g}"
                for rival, scores in baselines.items()
                if name in scores
            )
            print(f"{name:<22} {shown:<10} {beside and f'({beside})'}".rstrip())


def printer(as_json: bool, output: Path | None) -> Callable[..., None] | None:
    """Results that go to a file are printed too only as JSON."""
    return partial(print_predictions, as_json=as_json) if as_json or not output else None


def print_predictions(
    examples: Sequence[Sequence[str]], predictions: Sequence[dict[str, Any]], as_json: bool
) -> None:
    headed = any("\n" in prediction.get("text", "") for prediction in predictions)
    for texts, prediction in zip(examples, predictions, strict=True):
        if as_json:
            print(to_json(prediction))
        elif "text" in prediction:
            print(f"==> {_shown(texts)}\n" * headed + prediction["text"])
            if alignment := prediction.get("alignment"):
                print(_strongest_links(**alignment))
        elif "neighbours" in prediction:
            near = "  ".join(f"{n['word']} {n['score']:.2f}" for n in prediction["neighbours"])
            print(f"{_shown(texts)}: {near}")
        elif (vectors := prediction.get("embedding")) is not None:
            first = " ".join(f"{value:7.4f}" for value in vectors.ravel()[:4])
            print(f"{first} ... ({' x '.join(map(str, vectors.shape))})  {_shown(texts)}")
        elif "value" in prediction:
            print(f"{prediction['value']:.6g}  {_shown(texts)}")
        elif "entities" in prediction:
            print(f"{_entities(prediction['entities'])}  {_shown(texts)}")
        elif "answer" in prediction:
            print(f"{prediction['answer']!r}  {prediction['score']:.1%}  {_shown(texts)}")
        elif "fills" in prediction:
            print(_shown(texts))
            for fills in prediction["fills"]:
                print("  " + "  ".join(f"{fill['token']} {fill['score']:.1%}" for fill in fills))
        elif "labels" in prediction:
            labels = [f"{name} {prediction['scores'][name]:.0%}" for name in prediction["labels"]]
            print(f"{', '.join(labels) or '(none)'}  {_shown(texts)}")
        else:
            texts = (texts[0], prediction["choice"]) if "choice" in prediction else texts
            label, width = prediction["label"], max(map(len, prediction["scores"]))
            print(f"{label:<{width}}  {prediction['scores'][label]:6.1%}  {_shown(texts)}")


def print_stream(pieces: Iterable[str]) -> None:
    for piece in pieces:
        print(piece, end="", flush=True)
    print()


def print_summary(description: str, summary: dict[str, Any], as_json: bool) -> None:
    if as_json:
        console.say(description)
        print(to_json(summary))
        return
    print(description)
    if summary["labels"]:
        print("Labels:", listing((f"{label} {n:,}" for label, n in summary["labels"].items()), 50))
    print("First rows:")
    for row in summary["sample"]:
        texts = _shown([row[key] for key in ("text", "pair") if key in row])
        label = row["label"]
        if "choices" in row:
            label = f"{label}, {excerpt(row['choices'][int(label)])}"
        elif isinstance(label, list | tuple):
            is_tagged = any(isinstance(item, dict) for item in label)
            label = _entities(label) if is_tagged else ", ".join(label) or "(none)"
        print(f"  {texts}" if label is None else f"  {texts}  ->  {label}")


def _strongest_links(source: list[str], target: list[str], weights: list[list[float]]) -> str:
    rows = zip(target, weights, strict=True)
    return "\n".join(f"  {new:<16} {source[w.index(max(w))]} {max(w):.0%}" for new, w in rows)


def _entities(entities: Iterable[dict[str, Any]]) -> str:
    return ", ".join(f"{entity['label']} {entity['text']!r}" for entity in entities) or "(none)"


def _shown(texts: Sequence[str]) -> str:
    return "  ".join(excerpt(text, 80 // len(texts)) for text in texts)
