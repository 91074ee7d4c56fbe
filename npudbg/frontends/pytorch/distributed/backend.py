"""Registers the backend `hccl`, and gives the names that torch_npu has for it."""

import copy
from typing import Any

import torch.distributed as dist

from npudbg.frontends.pytorch.distributed import watchdog, without_values
from npudbg.frontends.pytorch.distributed.settings import Options
from npudbg.frontends.pytorch.extension import extension

ProcessGroupHCCL = extension.ProcessGroupHCCL
C10D_MEMBERS = {
    "ProcessGroupHCCL": ProcessGroupHCCL,
    "_dump_hccl_trace": watchdog.dump_trace,
    "_dump_hccl_trace_json": watchdog.dump_trace_json,
}
"""What `torch_npu._C._distributed_c10d` has."""


def _create(given: Any, program_options: Options | None) -> Any:
    if not isinstance(program_options, Options | None):
        raise TypeError("The pg_options of the backend hccl must be a ProcessGroupHCCL.Options.")
    options = copy.copy(program_options) or Options()
    options.group_id = given.group_id
    options.global_ranks_in_group = given.global_ranks_in_group
    options._timeout = given.timeout
    return ProcessGroupHCCL(given.store, given.group_rank, given.group_size, options)


def is_hccl_available() -> bool:
    return True


def register() -> None:
    ProcessGroupHCCL.Options = Options
    ProcessGroupHCCL.options = property(lambda self: self.group.options)
    ProcessGroupHCCL.get_hccl_comm_name = lambda self, *given, **named: self.group.get_hccl_comm_name(*given, **named)
    dist.Backend.register_backend("hccl", _create, extended_api=True, devices=["npu"])
    dist.is_hccl_available = is_hccl_available
    without_values.meet_no_peers()
