"""Which of a node's GPUs belong to this process, which Slurm or Open MPI started as one of its tasks.

Left to itself, JAX gives each task a single GPU, however many the launcher allotted to it.
"""

from __future__ import annotations

import re
from collections.abc import Mapping


def own_gpus(environment: Mapping[str, str]) -> str | None:
    """Chooses this process's GPUs from the launcher's environment variables.

    Returns:
        Their positions among the visible GPUs, separated by commas; or "all"; or None, to leave it to JAX.
    """
    place = _place_on_node(environment)
    if place is None or "JAX_LOCAL_DEVICE_IDS" in environment:
        return None
    rank, tasks = place
    listed = environment.get("CUDA_VISIBLE_DEVICES") or environment.get("ROCR_VISIBLE_DEVICES")
    if tasks == 1:
        return "all"
    if not listed:
        return None
    visible = listed.count(",") + 1
    per_task = environment.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]  # Written as "4" or "h100:4".
    least_on_node = max(tasks, int(environment.get("SLURM_GPUS_ON_NODE", 0)))  # Each task has a GPU or more.
    # If this task sees fewer GPUs than the node has, or exactly one task's share, then the launcher has
    # already hidden the other tasks' GPUs.
    if visible < least_on_node or per_task == str(visible):
        return "all"
    # Otherwise every task sees all of the node's GPUs, and takes an even share.
    return ",".join(map(str, range(rank * visible // tasks, (rank + 1) * visible // tasks)))


def _place_on_node(environment: Mapping[str, str]) -> tuple[int, int] | None:
    """This task's number on its node, and the node's task count. None if no launcher gives them."""
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in environment:
        return int(environment["OMPI_COMM_WORLD_LOCAL_RANK"]), int(environment["OMPI_COMM_WORLD_LOCAL_SIZE"])
    if counts := environment.get("SLURM_STEP_TASKS_PER_NODE"):
        # For example, "2(x3),1" means three nodes with 2 tasks each, and then one node with 1.
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
        by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
        return int(environment["SLURM_LOCALID"]), by_node[int(environment["SLURM_NODEID"])]
    return None
