import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from hypdist.sharding.processes import avoid_cached_programs


@pytest.fixture
def programs(tmp_path):
    """A cache of its own, which keeps every program."""
    options = {
        "jax_compilation_cache_dir": str(tmp_path),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_enable_compilation_cache": True,
    }
    before = {name: jax.config.values[name] for name in options}

    def use(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    use(options)
    yield tmp_path
    use(before)


@pytest.mark.parametrize("processes, kept", [(1, 2), (2, 1)])
def test_several_processes_stop_using_the_cache_on_any_platform(programs, monkeypatch, processes, kept):
    jax.jit(lambda x: x + 1)(np.float32(1))  # As a user's encoder is built before `train` is called.
    with monkeypatch.context() as patch:
        patch.setattr(jax, "process_count", lambda: processes)
        patch.setattr(jax, "default_backend", lambda: "gpu")
        avoid_cached_programs()
    jax.jit(lambda x: x * 3)(np.float32(1))
    assert len(list(programs.glob("*-cache"))) == kept
