"""The templates of the pages. Each makes one file, with its style and script inside it."""

from typing import Any


def render(page: str, /, **values: Any) -> str:
    import jinja2  # Predicting has no use for it, and so does not wait for it.

    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    return templates.get_template(f"{page}.html.jinja").render(values)
