"""A document as one HTML file that loads nothing and runs nothing."""

import base64
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from drafthead.eval.output.document import Bars, Document, Lines, printable


def page(document: Document) -> str:
    environment = Environment(
        loader=PackageLoader("drafthead.eval.output", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_clean,
    )
    return environment.get_template("page.html.jinja").render(document=document, image=_image, describe=_describe)


def _clean(value: Any) -> Any:
    return printable(value, keeping="\n\t\u200c\u200d") if isinstance(value, str) else value


def _image(plot: Bars | Lines) -> str:
    from drafthead.eval.output.plots import draw  # matplotlib is slow to import

    return "data:image/svg+xml;base64," + base64.b64encode(draw(plot, "svg")).decode()


def _describe(plot: Bars | Lines) -> str:
    return plot.axis if isinstance(plot, Bars) else f"{plot.y_axis}, by {plot.x_axis.lower()}"
