"""Writing figures so that users' text stays text."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from hypdist.terminal import console

_PLAIN_TEXT: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "svg.fonttype": "none",
}


def rendered(draw: Callable[[], Figure], kind: str) -> bytes:
    """The file's content. matplotlib would otherwise read what stands between dollar signs as a formula."""
    with matplotlib.rc_context(_PLAIN_TEXT), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        draw().savefig(content := io.BytesIO(), format=kind, dpi=130)
    if kind != "svg" and any("missing from" in str(warning.message) for warning in caught):
        console().print("warning: the font lacks some of the labels' characters; --format svg keeps them")
    return content.getvalue()
