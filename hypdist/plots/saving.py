"""Renders a run's pictures and writes them to files."""

from __future__ import annotations

import functools
import io
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import matplotlib
from etils import epath
from matplotlib.figure import Figure

from hypdist.errors import UsageError
from hypdist.inference.ranker import Ranker
from hypdist.plots import curves, disk
from hypdist.runs.folder import RunFolder
from hypdist.runs.places import make_folder, place, replace
from hypdist.sharding.peers import on_leader
from hypdist.terminal import console

# Labels are drawn as they are: matplotlib would otherwise read text between dollar signs as a formula. An SVG
# file stores them as text, not outlines, so its viewer can show characters that matplotlib's font lacks.
_PLAIN_TEXT: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "svg.fonttype": "none",
}


def rendered(draw: Callable[[], Figure], kind: str) -> bytes:
    """Calls `draw` under the `_PLAIN_TEXT` settings. Returns a file of format `kind`: png, svg or pdf."""
    with matplotlib.rc_context(_PLAIN_TEXT), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        draw().savefig(content := io.BytesIO(), format=kind, dpi=130)
    if kind != "svg" and any("missing from" in str(warning.message) for warning in caught):
        console().print("warning: the font lacks some of the labels' characters; --format svg keeps them")
    return content.getvalue()


def save_pictures(
    run_dir: Path, ranker: Callable[[], Ranker], out: Path | None = None, kind: str = "png"
) -> Iterator[epath.Path]:
    """Writes a run's learning curves and its picture of the classes, and yields each file's path.

    The files go into `out`, by default the run's plots folder, in the format `kind`. `run_dir` may also be a
    folder written by `hypdist export`, which has no metrics.jsonl and so gets no curves. A run with metrics
    but no checkpoint yet gets only curves.

    `ranker` is a function that loads the model. It is called only if the classes are drawn.
    """
    folder = RunFolder(run_dir)
    folder.read()  # Raises a helpful error if this is not a run folder.
    pictures: dict[str, Callable[[], Figure]] = {}
    lines = folder.comparable()  # The logged metrics, without scores from an earlier validation set.
    if lines:
        pictures["curves"] = functools.partial(curves.draw, lines)
    if lines and not folder.latest_step():
        console().print(f"{folder.path} has no checkpoint yet, so its classes are not drawn")
    else:
        pictures["classes"] = functools.partial(disk.draw, ranker())
    target = folder.path / "plots" if out is None else place(out)  # `out` may be local or in a bucket.
    for name, draw in pictures.items():
        path = target / f"{name}.{kind}"
        # Every process draws, since fetching a sharded head's classes needs them all. Only one writes.
        content = rendered(draw, kind)
        on_leader(functools.partial(_write, path, content))
        yield path


def _write(path: epath.Path, content: bytes) -> None:
    try:
        make_folder(path.parent)
        replace(path, content)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}; choose another --out") from None
