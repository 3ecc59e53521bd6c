import collections
import gc
import os
import types

import jax
import numpy as np
import pytest
from hypothesis import settings

from hypdist import terminal
from hypdist.cli import main
from hypdist.testing import simulate_devices
from tests.processes import training
from tests.small_run import write_rows

simulate_devices(8)

# The suite's time goes into compiling small programs. The tests that ask for `optimized` run as users do.
jax.config.update("jax_disable_most_optimizations", True)
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # For the commands that tests start.

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test marked sweep_beyond(n), the slow cases after the first n are sweeps."""
    seen = collections.Counter()
    for item in items:
        marker = item.get_closest_marker("sweep_beyond")
        if marker and item.get_closest_marker("slow") and not item.get_closest_marker("sweep"):
            seen[item.function] += 1
            if seen[item.function] > marker.args[0]:
                item.add_marker(pytest.mark.sweep)


def pytest_collection_finish():
    gc.freeze()  # Tracing makes many objects, and each full collection would walk every library.


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    """New for each run of the suite. All its workers and commands share their compiled programs."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    root = tmp_path_factory.getbasetemp()
    programs = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "programs"
    for name, value in {
        "jax_compilation_cache_dir": str(programs),
        "jax_persistent_cache_min_compile_time_secs": 0.02,
    }.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


@pytest.fixture(scope="module")
def optimized():
    jax.clear_caches()  # JAX's caches in memory do not tell the two kinds of program apart.
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(autouse=True)
def _fresh_warnings():
    terminal._warned.clear()


@pytest.fixture(autouse=True)
def _no_cloud(monkeypatch):
    """A bucket's client looks for credentials at outside addresses as soon as it is made."""
    monkeypatch.setattr("fsspec.filesystem", lambda name, **_: pytest.fail(f"a client for {name} was made"))


def _even_matmul(a, b, dtype):
    """For the interpreter's wgmma. In float32, BLAS rounds equal columns unequally, and ties would break."""
    return (np.asarray(a, np.float64) @ np.asarray(b, np.float64)).astype(dtype)


@pytest.fixture
def gpu_interpreter(monkeypatch):
    """The interpreter raises at a race. It does not count wgmma's reads, so they are added here."""
    if jax.__version_info__ < (0, 12):
        pytest.skip("this JAX cannot interpret the GPU kernels")
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    wgmma = gpu_callbacks.wgmma

    def watched(**call):
        memory, thread = gpu_callbacks._get_shared_memory(), call["thread"]
        clock = memory.clocks[thread]
        clock.inc(
            memory.all_concurrent_threads[thread] + 1
        )  # A single warp's entry, which is otherwise idle.
        for operand in "b" if call["a_is_value"] else "ab":
            key = gpu_callbacks.HostAllocationKey.from_array(call[f"{operand}_allocation_key_as_array"])
            access = memory.access(key, jax.tree.map(int, call[f"{operand}_transforms"]))
            gpu_callbacks.get_races().check_read(thread, clock.async_smem_clock.copy(), key, access)
        return wgmma(**call)

    monkeypatch.setattr(gpu_callbacks, "wgmma", gpu_callbacks.fail_on_exception(watched))
    monkeypatch.setattr(gpu_callbacks, "np", types.SimpleNamespace(**vars(np) | {"matmul": _even_matmul}))
    yield
    jax._src.dispatch.runtime_tokens.clear()  # A launch that failed would fail the next.
    gpu_callbacks.reset_gpu_interpret_mode_state()


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    yield
    jax.clear_caches()


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """With the files of `tests.processes.training`."""
    folder = tmp_path_factory.mktemp("processes")
    write_rows(folder / "train.tsv")
    write_rows(folder / "valid.tsv", 9, seed=1)
    return folder


@pytest.fixture(scope="session")
def alone(folder):
    """That run, by one process."""
    main(training(folder, "alone", "--mesh", "1x1"))
    return folder / "alone"
