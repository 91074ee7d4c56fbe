"""Each call of the backend: its checks, and the collective that it stands for. process_group.cpp calls these."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from npudbg.frontends.pytorch import devices, streams
from npudbg.frontends.pytorch.distributed import replicas, without_values
from npudbg.frontends.pytorch.distributed.group import Group, Work, refusal
from npudbg.frontends.pytorch.distributed.settings import Options
from npudbg.frontends.pytorch.distributed.steps import Reduction, Steps, check_reduction, check_tensors, described

Tensors = list[Tensor]
BY_NAME: "WeakValueDictionary[str, Hccl]" = WeakValueDictionary()
"""The groups by the names that fused operators take as `hcom`."""


class _Transfer(NamedTuple):
    op_type: str
    tensor: Tensor
    peer: int


def _same_type(tensors: Sequence[Tensor]) -> None:
    if len({tensor.dtype for tensor in tensors}) > 1:
        raise refusal("Tensors must have identical type", "ERR02002")


class Hccl(Group):
    def __init__(self, store: Any, rank: int, size: int, options: Options | None) -> None:
        super().__init__(store, rank, size, options)
        self._batch: list[_Transfer] | None = None
        self._batched_works: list[Work] = []
        replicas.follow()
        without_values.prepare()

    def get_hccl_comm_name(self, rankid: int = 0, init_comm: bool = True) -> str:
        name = f"group_name_{self.counters.name}"
        BY_NAME[name] = self
        return name

    def _steps(self, op_type: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Steps:
        work = self.begin(op_type, inputs, outputs)
        if self._batch is not None:
            self._batched_works.append(work)
        return Steps(work)

    def _check_root(self, root: int) -> None:
        if not 0 <= root < self.size:
            raise refusal(f"invalid root rank: {root}, in a group of {self.size}", "ERR02003")

    def _check_list(self, tensors: Tensors, own: Tensor, may_differ: bool) -> list[int]:
        """Check a list with a tensor for each rank. Return their lengths if those differ, and otherwise nothing."""
        check_tensors(tensors, needs_order=False)
        _same_type([own, *tensors])
        if len(tensors) != self.size:
            raise refusal(f"The list has {len(tensors)} tensors, and the group {self.size} ranks.", "ERR02001")
        counts = [tensor.numel() for tensor in tensors]
        is_uneven = len(set(counts)) > 1
        if counts[self.rank] != own.numel() or (is_uneven and not may_differ):
            raise refusal(f"The list's tensors have {counts} elements, and this rank's has {own.numel()}.", "ERR02001")
        return counts if is_uneven else []

    def _check_whole(self, whole: Tensor, part: Tensor, whole_is: str, part_is: str) -> None:
        if whole.dtype != part.dtype:
            raise refusal("output tensor must have the same type as input tensor", "ERR02002")
        if whole.numel() != self.size * part.numel():
            sizes = f"{whole.numel()} is not {self.size} × {part.numel()}"
            why = f"{whole_is} tensor size must be equal to world_size times {part_is} tensor size, and {sizes}"
            raise refusal(why, "ERR02001")

    def broadcast(self, tensors: Tensors, root: int) -> Work:
        check_tensors(tensors)
        self._check_root(root)
        with self._steps("BROADCAST", tensors, tensors) as steps:
            for tensor in tensors:
                sides = ([tensor], []) if self.rank == root else ([], [tensor])
                steps.move(described("Broadcast", tensor, tensor.numel(), root, ()), *sides)
                replicas.note_shared(self, tensor, is_reduced=False)
        return steps.work

    def allreduce(self, tensors: Tensors, how: tuple[Any, ...]) -> Work:
        reduction = Reduction(*how)
        check_tensors(tensors)
        for tensor in tensors:
            check_reduction(reduction, tensor)
        with self._steps("ALLREDUCE", tensors, tensors) as steps:
            for tensor in tensors:
                steps.reduce(described("AllReduce", tensor, tensor.numel(), None, ()), reduction, [tensor], tensor)
                replicas.note_shared(self, tensor, is_reduced=True)
        return steps.work

    def reduce(self, tensors: Tensors, how: tuple[Any, ...], root: int) -> Work:
        reduction = Reduction(*how)
        [tensor] = tensors
        check_tensors(tensors)
        check_reduction(reduction, tensor)
        self._check_root(root)
        with self._steps("REDUCE", tensors, tensors) as steps:
            call = described("Reduce", tensor, tensor.numel(), root, ())
            steps.reduce(call, reduction, tensors, tensor if self.rank == root else None)
        return steps.work

    def allgather(self, lists: list[Tensors], inputs: Tensors) -> Work:
        [outputs], [own] = lists, inputs
        check_tensors(inputs)
        counts = self._check_list(outputs, own, may_differ=True)
        with self._steps("ALLGATHER", inputs, outputs) as steps:
            call = (
                described("AllGatherV", own, 0, None, counts)
                if counts
                else described("AllGather", own, own.numel(), None, ())
            )
            steps.move(call, inputs, outputs)
        return steps.work

    def allgather_into_tensors(self, outputs: Tensors, inputs: Tensors) -> Work:
        check_tensors([*inputs, *outputs])
        for whole, own in zip(outputs, inputs, strict=True):
            self._check_whole(whole, own, "output", "input")
        with self._steps("_ALLGATHER_BASE", inputs, outputs) as steps:
            for whole, own in zip(outputs, inputs, strict=True):
                steps.move(described("AllGather", own, own.numel(), None, ()), [own], [whole])
        return steps.work

    def gather(self, lists: list[Tensors], inputs: Tensors, root: int) -> Work:
        [own] = inputs
        check_tensors(inputs)
        self._check_root(root)
        outputs = lists[0] if lists and self.rank == root else []
        if self.rank == root:
            self._check_list(outputs, own, may_differ=False)
        with self._steps("GATHER", inputs, outputs) as steps:
            steps.move(described("Gather", own, own.numel(), root, ()), inputs, outputs)
        return steps.work

    def scatter(self, outputs: Tensors, lists: list[Tensors], root: int) -> Work:
        [own] = outputs
        check_tensors(outputs)
        self._check_root(root)
        inputs = lists[0] if lists and self.rank == root else []
        if self.rank == root:
            self._check_list(inputs, own, may_differ=False)
        with self._steps("SCATTER", inputs, outputs) as steps:
            steps.move(described("Scatter", own, own.numel(), root, ()), inputs, outputs)
        return steps.work

    def reduce_scatter(self, outputs: Tensors, lists: list[Tensors], how: tuple[Any, ...]) -> Work:
        reduction = Reduction(*how)
        [own], [inputs] = outputs, lists
        check_tensors(outputs)
        check_reduction(reduction, own)
        counts = self._check_list(inputs, own, may_differ=True)
        with self._steps("REDUCE_SCATTER", inputs, outputs) as steps:
            op_type, elements = ("ReduceScatterV", 0) if counts else ("ReduceScatter", own.numel())
            steps.reduce(described(op_type, own, elements, None, counts), reduction, inputs, own)
        return steps.work

    def reduce_scatter_tensors(self, outputs: Tensors, inputs: Tensors, how: tuple[Any, ...]) -> Work:
        reduction = Reduction(*how)
        check_tensors([*inputs, *outputs])
        for own, whole in zip(outputs, inputs, strict=True):
            check_reduction(reduction, own)
            self._check_whole(whole, own, "input", "output")
        with self._steps("_REDUCE_SCATTER_BASE", inputs, outputs) as steps:
            for own, whole in zip(outputs, inputs, strict=True):
                steps.reduce(described("ReduceScatter", own, own.numel(), None, ()), reduction, [whole], own)
        return steps.work

    def _split_counts(self, tensor: Tensor, splits: list[int]) -> list[int]:
        rows = tensor.shape[0] if tensor.dim() else 1
        if not splits:
            if rows % self.size:
                raise refusal(
                    f"Tensor's dim 0 does not divide equally across group size: {rows} by {self.size}", "ERR02001"
                )
            splits = [rows // self.size] * self.size
        if len(splits) != self.size:
            raise refusal(f"Number of tensor splits not equal to group size: {splits} for {self.size}", "ERR02001")
        if sum(splits) != rows or min(splits) < 0:
            raise refusal(f"Split sizes doesn't match total dim 0 size: {splits} for {rows}", "ERR02001")
        return [split * prod(tensor.shape[1:]) for split in splits]

    def alltoall_single(self, output: Tensor, given: Tensor, output_splits: list[int], input_splits: list[int]) -> Work:
        check_tensors([given, output])
        _same_type([given, output])
        sent, received = self._split_counts(given, input_splits), self._split_counts(output, output_splits)
        if input_splits or output_splits or sent != received:
            call = described("AlltoAllV", given, 0, None, sent + received)
        else:
            call = described("AlltoAll", given, sent[0], None, ())
        with self._steps("ALLTOALL_BASE", [given], [output]) as steps:
            steps.move(call, [given], [output])
        return steps.work

    def alltoall(self, outputs: Tensors, inputs: Tensors) -> Work:
        check_tensors([*inputs, *outputs], needs_order=False)
        _same_type([*inputs, *outputs])
        if not len(inputs) == len(outputs) == self.size:
            raise refusal(f"Each list needs a tensor for each of the {self.size} ranks.", "ERR02001")
        with self._steps("ALLTOALL", inputs, outputs) as steps:
            counts = [tensor.numel() for tensor in (*inputs, *outputs)]
            steps.move(described("AlltoAllV", inputs[0], 0, None, counts), inputs, outputs)
        return steps.work

    def barrier(self, device_ids: list[int]) -> Work:
        device = next(iter(device_ids), self.device)
        if device is None:
            device = devices.chosen_device(self.counters.job_ranks[self.rank])
        token = torch.zeros(1, dtype=torch.float32, device=torch.device("npu", device))
        with self._steps("ALLREDUCE", [token], [token]) as steps:
            steps.reduce(
                described("AllReduce", token, 1, None, ())._replace(purpose="Barrier"), Reduction(), [token], token
            )
        steps.work.is_barrier = True
        return steps.work

    def _queue_transfer(self, steps: Steps, transfer: _Transfer) -> None:
        op_type, tensor, peer = transfer
        sides = ([tensor], []) if op_type == "Send" else ([], [tensor])
        steps.move(described(op_type, tensor, tensor.numel(), peer, ()), *sides)

    def transfer(self, op_type: str, tensors: Tensors, peer: int) -> Work:
        """Send or receive, on the stream that this rank has for the peer."""
        [tensor] = tensors
        check_tensors(tensors)
        if self._batch is not None:
            self._batch.append(_Transfer(op_type, tensor, peer))
            return Work(self)
        with Steps(self.begin(op_type.upper(), tensors, tensors, peer), meets=False) as steps:
            self._queue_transfer(steps, _Transfer(op_type, tensor, peer))
        steps.work.source = peer
        return steps.work

    def receive_from_any(self) -> Work:
        raise refusal("ProcessGroupHCCL does not support recv from any source. Pass src.", "ERR02007")

    def start_batch(self) -> None:
        self._batch = []
        self._batched_works = []

    def end_batch(self) -> Work:
        transfers, self._batch = self._batch or [], None
        works, self._batched_works = self._batched_works, []
        if transfers:
            works.append(self._exchange(transfers))
        if not works:
            return Work(self)
        *earlier, last = works  # All are on the group's stream, so the last one's end is that of all.
        last.outputs = [tensor for work in works for tensor in work.outputs]
        last.held = [tensor for work in works for tensor in work.held]
        last.marks += [mark for work in earlier for mark in work.marks]
        return last

    def _exchange(self, transfers: list[_Transfer]) -> Work:
        """Queue a batch. It holds the group's stream, while each direction to each peer runs on a further one."""
        lanes: dict[tuple[str, int], list[_Transfer]] = {}
        for transfer in transfers:
            lanes.setdefault((transfer.op_type, transfer.peer), []).append(transfer)
        to_self = [[one.tensor for one in lanes.pop((op_type, self.rank), ())] for op_type in ("Send", "Recv")]
        if [one.nbytes for one in to_self[0]] != [one.nbytes for one in to_self[1]]:
            raise refusal("A rank's sends to itself and its receives from itself do not match.", "ERR02001")
        tensors = [transfer.tensor for transfer in transfers]
        with Steps(self.begin("COALESCED", tensors, tensors, is_batch=True), meets=False) as steps:
            steps.start(None)
            own = steps.work.stream
            sides = [self.stream(lane) for lane in lanes] if len(lanes) > 1 else []
            for side in sides:
                self.order(side, own)
            for stream, of_lane in zip(sides or [own], lanes.values(), strict=False):
                with streams.StreamContext(stream):
                    for transfer in of_lane:
                        self._queue_transfer(steps, transfer)
            for side in sides:
                self.order(own, side)
            for source, target in zip(*to_self, strict=True):
                target.data.copy_(source.view(target.dtype).view_as(target))
        return steps.work
