"""The positional arguments that the verbs share."""

from pathlib import Path
from typing import Annotated

import tyro

Run = Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="RUN")]
File = Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="FILE")]
