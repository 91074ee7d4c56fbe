"""Makes a group's backend, and gives the names that torch_npu has for it."""

import copy
from typing import Any

import torch.distributed as dist

from npudbg.frontends.pytorch.distributed import watchdog, without_values
from npudbg.frontends.pytorch.distributed.settings import Options
from npudbg.frontends.pytorch.extension import extension
from npudbg.frontends.pytorch.wrapping import replace_in_distributed

ProcessGroupHCCL = extension.ProcessGroupHCCL
C10D_MEMBERS = {
    "ProcessGroupHCCL": ProcessGroupHCCL,
    "_dump_hccl_trace": watchdog.dump_trace,
    "_dump_hccl_trace_json": watchdog.dump_trace_json,
}
"""What `torch_npu._C._distributed_c10d` has."""


def create(given: Any, program_options: Options | None) -> Any:
    if not isinstance(program_options, Options | None):
        raise TypeError("The pg_options of the backend hccl must be a ProcessGroupHCCL.Options.")
    options = copy.copy(program_options) or Options()
    options.group_id = given.group_id
    options.global_ranks_in_group = given.global_ranks_in_group
    options._timeout = given.timeout
    return ProcessGroupHCCL(given.store, given.group_rank, given.group_size, options)


def _split_group(_: Any, parent_pg: Any = None, split_ranks: Any = None, *more: Any, **options: Any) -> Any:
    """Make each part a new group. A device mesh splits the default group once that is bound to a device."""
    if not split_ranks:
        raise ValueError("split_ranks cannot be None or empty")
    options |= zip(("timeout", "pg_options", "group_desc", "backend"), more, strict=False)
    parent = parent_pg or dist.group.WORLD
    members = dist.get_process_group_ranks(parent)
    own = None
    for part in split_ranks:
        ranks = [members[rank] for rank in part]
        group = dist.new_group(ranks, use_local_synchronization=parent is not dist.group.WORLD, **options)
        if dist.get_rank() in ranks:
            own = group
    return own


def _is_in_use() -> bool:
    return bool(dist.is_initialized() and "hccl" in dist.get_backend_config())


def prepare() -> None:
    ProcessGroupHCCL.Options = Options
    ProcessGroupHCCL.options = property(lambda self: self.group.options)
    ProcessGroupHCCL.get_hccl_comm_name = lambda self, *given, **named: self.group.get_hccl_comm_name(*given, **named)
    dist.Backend.backend_capability["gloo"].append("npu")  # PyTorch asks for that once a group is bound to an npu.
    replace_in_distributed("split_group", _split_group, _is_in_use)
    without_values.meet_no_peers()
