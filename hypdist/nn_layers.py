"""`hypdist.heads`, under the name that hyperbolix gives it."""

from hypdist.heads import *  # noqa: F403
from hypdist.heads import __all__ as __all__
