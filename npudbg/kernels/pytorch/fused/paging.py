"""A paged cache of keys or values: where a sequence's positions lie in it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from npudbg.kernels.pytorch.fused.definition import check_indices


def check_blocks(table: Tensor, lengths: Sequence[int], blocks: int, block_size: int) -> None:
    """Fail the task if a block id that these lengths reach is not one of the cache's. The rest may be anything."""
    reach = torch.zeros(len(table), 1, dtype=torch.int64)
    reach[: len(lengths), 0] = torch.tensor(lengths, dtype=torch.int64)
    check_indices("block_table", table, 0, blocks - 1, torch.arange(table.shape[1]) * block_size < reach)


def gathered(cache: Tensor, blocks: Tensor, length: int) -> Tensor:
    """Return the first positions (N, S, D) of one sequence, from a cache (blocks, block size, N, D)."""
    positions = torch.arange(length)
    block_size = cache.shape[1]
    return cache[blocks[positions // block_size].long(), positions % block_size].transpose(0, 1)
