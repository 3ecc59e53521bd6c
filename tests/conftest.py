import os

import jax
import pytest
from hypothesis import settings

from hypdist.testing import simulate_devices

simulate_devices(8)

# The suite's time goes into compiling small programs.
jax.config.update("jax_disable_most_optimizations", True)
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # For the commands that tests start.
# A command that a test calls in this process would turn the cache on for all later tests.
jax.config.update("jax_enable_compilation_cache", False)

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    yield
    jax.clear_caches()
