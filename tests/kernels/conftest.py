import jax
import pytest


@pytest.fixture
def hopper(monkeypatch):
    """The interpreter raises at a race. It does not count wgmma's reads, so they are added here."""
    if jax.__version_info__ < (0, 12):
        pytest.skip("this JAX cannot interpret a wgmma from registers")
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
    yield
    jax._src.dispatch.runtime_tokens.clear()  # A launch that failed would fail the next.
    gpu_callbacks.reset_gpu_interpret_mode_state()
