"""`hypdist.heads`, under the name that hyperbolix gives it."""

from hypdist.heads import *  # noqa: F403
from hypdist.heads import __all__ as __all__


def __getattr__(name: str) -> None:
    if name.startswith(("Hyp", "FGG", "HTC", "HRC", "Lorentz", "Poincare", "hyp_")):
        raise ImportError(
            f"hypdist has only the heads; take {name} from hyperbolix.nn_layers, which works with them"
        )
    raise AttributeError(f"module 'hypdist.nn_layers' has no attribute {name!r}")
