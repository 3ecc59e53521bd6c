"""Writing a run's pictures, so that users' text stays text."""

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


def save_pictures(
    run_dir: Path, ranker: Callable[[], Ranker], out: Path | None = None, kind: str = "png"
) -> Iterator[epath.Path]:
    """Draws what there is to draw of a run, by default into its own folder, and gives each file's path."""
    folder = RunFolder(run_dir)
    folder.read()  # Names what is wrong with a folder that is no run.
    pictures: dict[str, Callable[[], Figure]] = {}
    if lines := folder.comparable():
        pictures["curves"] = functools.partial(curves.draw, lines)
    if lines and not folder.latest_step():
        console().print(f"{folder.path} has no checkpoint yet, so its classes are not drawn")
    else:
        pictures["classes"] = functools.partial(disk.draw, ranker())
    target = folder.path / "plots" if out is None else place(out)
    for name, draw in pictures.items():
        on_leader(functools.partial(_write, path := target / f"{name}.{kind}", rendered(draw, kind)))
        yield path


def _write(path: epath.Path, content: bytes) -> None:
    try:
        make_folder(path.parent)
        replace(path, content)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}; choose another --out") from None
