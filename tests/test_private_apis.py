"""Each private name that hypdist takes from another library still does what hypdist needs."""

import re
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from etils import epath

import hypdist
from hypdist import private_apis
from hypdist.kernels.selection import GPU_INTERPRETER_SINCE


def test_no_other_module_imports_a_private_one():
    private = re.compile(r"\b(jax|flax|orbax|etils|grain|optax)(\.\w+)*\._[a-z]")
    files = Path(hypdist.__file__).parent.rglob("*.py")
    assert [path.name for path in files if private.search(path.read_text())] == ["private_apis.py"]


def test_the_distributed_state_is_that_of_one_process():
    state = private_apis.distributed_state()
    assert (state.client, state.num_processes, state.process_id) == (None, 1, 0)


def test_a_path_turns_off_the_listing_cache_of_its_backend(monkeypatch, tmp_path):
    system = types.SimpleNamespace(dircache=types.SimpleNamespace(use_listings_cache=True))
    backend = types.SimpleNamespace(fs=lambda _: system, exists=lambda _: True)
    monkeypatch.setattr(type(epath.Path()), "_backend", backend)

    class Uncached(private_apis.UncachedListings, type(epath.Path())):
        pass

    assert Uncached(tmp_path / "absent").exists() and not system.dircache.use_listings_cache


@pytest.mark.slow
@pytest.mark.skipif(jax.__version_info__ < GPU_INTERPRETER_SINCE, reason="needs a newer JAX")
def test_the_gpu_interpreter_reports_the_start_and_the_end_of_a_kernel():
    from jax.experimental.pallas import mosaic_gpu as plgpu

    def double(x, out):
        out[...] = 2 * x[...]

    events, parameters = [], plgpu.InterpretGPUParams()
    private_apis.wrap_gpu_interpreter(lambda launch, _: events.append(launch), lambda _: events.append("end"))
    x = jnp.ones(128)
    assert plgpu.kernel(double, out_type=jax.typeof(x), interpret=parameters)(x).sum() == 256
    jax.effects_barrier()
    assert events == [parameters, "end"]
