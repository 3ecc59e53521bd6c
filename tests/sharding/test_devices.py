import dataclasses
import itertools

import pytest

import hypdist
from hypdist.sharding.visible import own_gpus

EIGHT = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7", "SLURM_GPUS_ON_NODE": "8"}


@pytest.mark.parametrize(
    "tasks, rank, more, expected",
    [
        ("1(x2)", 0, EIGHT, "all"),
        ("1(x2)", 0, {}, "all"),
        ("8(x2)", 3, EIGHT, "3"),
        ("4,2(x3)", 1, EIGHT, "4,5,6,7"),
        ("8(x2)", 3, EIGHT | {"CUDA_VISIBLE_DEVICES": "0"}, "all"),
        ("2(x2)", 1, {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "SLURM_GPUS_PER_TASK": "h100:4"}, "all"),
        ("8(x2)", 3, {}, None),
        ("1(x2)", 0, {"JAX_LOCAL_DEVICE_IDS": "1"}, None),
    ],
)
def test_a_task_uses_all_the_gpus_that_it_was_given(tasks, rank, more, expected):
    slurm = {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_NODEID": "1", "SLURM_LOCALID": str(rank)}
    assert own_gpus(slurm | more) == expected


@dataclasses.dataclass(frozen=True)
class Chip:
    id: int
    coords: tuple
    device_kind: str
    core_on_chip = process_index = slice_index = 0
    platform, num_cores, client = "tpu", 2, None


@pytest.mark.parametrize("shape", [(2, 32), (8, 8), (1, 64)])
@pytest.mark.parametrize(
    "kind, torus", [("TPU v4", (4, 4, 4)), ("TPU v5p", (4, 4, 4)), ("TPU v6 lite", (8, 8, 1))]
)
def test_any_mesh_fits_a_tpu_slice(shape, kind, torus):
    chips = [Chip(i, at, kind) for i, at in enumerate(itertools.product(*map(range, torus)))]
    mesh = hypdist.make_mesh(*shape, devices=chips)
    assert mesh.devices.shape == shape and set(mesh.devices.flat) == set(chips)
