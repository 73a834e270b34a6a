"""The parts of the site that are made as it is built: its navigation, and the gallery."""

import re
from itertools import groupby
from pathlib import Path
from typing import Any

from sphinx.application import Sphinx
from sphinx.util import logging

import nlm_jax
from nlm_jax.figures.gallery import save_all
from nlm_jax.figures.lectures.subjects import BERT, TIRED
from nlm_jax.report.pages import render


def navigation(readme: str) -> str:
    """Each table of the README's manual is a group of pages, so the two cannot disagree."""
    trees = []
    for group in readme.partition("\n## Manual\n")[2].split("\n### ")[1:]:
        pages = re.findall(r"(?m)^\| \[(.*?)\]\((.*?)\)", group)
        entries = "\n".join(f"{title} <{path}>" for title, path in pages)
        trees.append(
            f"```{{toctree}}\n:hidden:\n:caption: {group.splitlines()[0]}\n\n{entries}\n```"
        )
    return "\n\n".join(trees)


def gallery(out: Path) -> str:
    """Its files are written straight into the built site."""
    pages = {
        "explorer": nlm_jax.load("openai-community/gpt2").explore("The film was"),
        "viewer": nlm_jax.load(BERT).attention(TIRED),
    }
    parts = []
    for name, page in pages.items():
        page.save(out / f"{name}.html")
        link = f"../gallery/{name}.html"
        frame = f'<iframe class="live" src="{link}" title="The {name}" loading="lazy"></iframe>'
        parts += [f"## The {name}", f'<div>{frame}<a href="{link}">Open it alone</a></div>']
    for topic, entries in groupby(save_all(out, {}), lambda entry: entry["topic"]):
        parts += [f"## {topic}", *map(_slide, entries)]
    return "\n\n".join(parts)


def _slide(entry: dict[str, Any]) -> str:
    if "skipped" in entry:
        logging.getLogger(__name__).warning("%s is missing: %s", entry["name"], entry["skipped"])
        return ""
    return f"### {entry['name']}\n\n{render('slide', entry=entry, folder='../gallery/')}"


def complete(app: Sphinx, page: str, source: list[str]) -> None:
    if page == app.config.root_doc:
        source[0] += f"\n\n{navigation(source[0])}"
    elif page == "docs/gallery":
        app.env.note_reread()  # It depends on the code, which Sphinx does not watch.
        source[0] += f"\n\n{gallery(Path(app.outdir, 'gallery'))}"


def without_back_links(app: Sphinx, page: str, _: str, context: dict[str, Any], __: Any) -> None:
    """Sphinx takes a source file to be public in one module, so its links back can be dead."""
    if page.startswith("_modules/"):
        context["body"] = re.sub(r'<a class="viewcode-back".*?</a>', "", context["body"])


def setup(app: Sphinx) -> None:
    app.connect("source-read", complete)
    app.connect("html-page-context", without_back_links)
