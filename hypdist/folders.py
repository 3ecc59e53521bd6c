"""Where hypdist keeps what it can make again."""

from pathlib import Path


def default_cache() -> Path:
    import platformdirs  # The library works where only jax, flax and optax are installed.

    return platformdirs.user_cache_path("hypdist")
