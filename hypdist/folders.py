"""Where things are kept: on a disk or in a bucket, and what hypdist can make again."""

import contextlib
import re
import socket
from pathlib import Path

from hypdist.errors import UsageError


def default_cache() -> Path:
    import platformdirs  # The library works where only jax, flax and optax are installed.

    return platformdirs.user_cache_path("hypdist")


def address(path: object) -> str | None:
    """The URL that a path stands for, if any. pathlib makes gs:/bucket of gs://bucket."""
    found = re.match(r"([a-z][a-z0-9+]+):/+", name := str(path))
    if not found or (found[1] not in ("gs", "s3", "az") and Path(f"{found[1]}:").is_dir()):
        return None
    return f"{found[1]}://{name[found.end() :]}"


def require_disk(path: object, what: str) -> None:
    if url := address(path):
        raise UsageError(f"{what} must be on a disk, and {url} is not; use a local or a mounted folder")


def this_machine() -> str:
    """The same for processes of one host and one kernel, whose locks and open files hold among them."""
    boot = ""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{socket.gethostname()}/{boot}"
