"""Finds the memory that loops keep adding, when an allocation has failed.

The blocks that one stack holds are its pile. Much that is no leak also piles up from one line: a model's weights, an
optimiser's state, the activations of one pass through many layers. So a pile is a leak only if it is still growing, and
if the program did the same work again and again while it grew. Blocks are counted and sizes never compared, so shapes
may vary from round to round.
"""

import re
from collections import Counter
from collections.abc import Container, Sequence
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from npudbg.analysis.memory.history import ALLOC, FREE, History
from npudbg.kernels.tensors import Array
from npudbg.trace.queries import memory as queries
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Frame, Launch

_FEWEST_BLOCKS = 3
_FEWEST_BLOCKS_ONLY_FILLED = 4
_FEWEST_BLOCKS_UNUSED = 8
_MOST_STACKS = 100
_MOST_TASKS = 100_000
_ROUNDS_OF_GRACE = 3
_EVENTS_OF_GRACE = 16
_STATES_PER_PARAMETER = 3
_BIAS_TO_WEIGHT = 64
_LIBRARY_SETUP = re.compile(
    r"torch/optim/|torch/serialization\.py|torch/nn/modules/\w+\.py:(__init__|_apply|_load_from\w+)$|:from_pretrained$"
)
_SETUP_FUNCTION = re.compile(r"load|weight|param|init|build")


class Pile(NamedTuple):
    stack_id: int
    blocks: Array
    """The indices of the alloc events whose blocks the stack still holds, in the order of time."""


def calls_a_module(frame: Frame) -> bool:
    return frame.function in ("forward", "_wrapped_call_impl", "_call_impl")


def _device_inputs(launch: Launch) -> list[int]:
    """Return the addresses that a kernel reads and does not write. One that only fills its output has none."""
    if launch.plan.kind != "kernel":
        return []
    written = {operand.address for operand in launch.operands if operand.is_output}
    inputs = [operand.address for operand in launch.operands if operand.space == "device"]
    return [address for address in inputs if address is not None and address not in written]


def _uses_a_buffer(launch: Launch) -> bool:
    return launch.plan.kind in ("kernel", "memset") or launch.plan.name == "D2H"


class _Search:
    """The state of one device at one failure. `live` are the indices of the alloc events of its live blocks."""

    def __init__(self, trace: Trace, history: History, device: int | None, live: Array, failure: int) -> None:
        self.trace = trace
        self.history = history
        self.device = device
        self.live = np.sort(live)
        self.failure = failure
        earlier = history.events[:failure]
        is_on_device = np.isin(earlier["pool"], [pool.id for pool in history.pools_of(device)])
        self.allocs = np.flatnonzero(is_on_device & (earlier["action"] == ALLOC))
        self.alloc_stacks = earlier["stack"][self.allocs]
        self.frees = np.flatnonzero(is_on_device & (earlier["action"] == FREE))

    @cached_property
    def piles(self) -> list[Pile]:
        """The largest piles that are of a known line."""
        stacks = self.history.events["stack"][self.live]
        return [
            Pile(stack_id, self.live[stacks == stack_id])
            for stack_id, count, _ in self.history.by_stack(self.live)[:_MOST_STACKS]
            if stack_id and count >= _FEWEST_BLOCKS
        ]

    def is_leak(self, pile: Pile) -> bool:
        if not (self._was_added_to_lately(pile) and self._is_growing(pile)):
            return False
        return self._stacks_show_rounds(pile) if self.trace.is_imported else self._tasks_show_rounds(pile)

    def _was_added_to_lately(self, pile: Pile) -> bool:
        """Return whether the last block is at most a few rounds old. The longest pause in the pile is one round."""
        round_events = int(np.diff(pile.blocks).max())
        return bool(self.failure - pile.blocks[-1] <= _ROUNDS_OF_GRACE * round_events + _EVENTS_OF_GRACE)

    def _is_growing(self, pile: Pile) -> bool:
        """Return whether the stack's number of blocks is at a new height, and its low points keep rising."""
        born = self.allocs[self.alloc_stacks == pile.stack_id]
        freed = np.sort(self.history.freed_at[born])
        held_before = np.arange(len(born)) - np.searchsorted(freed, born)  # Before each allocation, so at low points.
        start = int(np.searchsorted(born, pile.blocks[0]))
        if start and 4 * (held_before[:start].max() + 1) > 3 * len(pile.blocks):
            return False  # It has held about as many before, and has freed them all.
        since_start = np.append(held_before[start:], len(pile.blocks))
        _, second_quarter, _, last_quarter = np.array_split(since_start, 4)
        return bool(last_quarter.min() > second_quarter.min())

    def _stacks_during(self, pile: Pile) -> Array:
        first, last = np.searchsorted(self.allocs, pile.blocks[[0, -1]])
        return np.unique(self.alloc_stacks[first : last + 1])

    def _failed_inside_loop(self, pile: Pile) -> bool:
        """Return whether the request that failed is one of those that were made while the pile grew."""
        return bool(self.history.events["stack"][self.failure] in self._stacks_during(pile))

    def _has_frees_between(self, pile: Pile) -> bool:
        first, last = np.searchsorted(self.frees, pile.blocks[[0, -1]])
        return bool(2 * (last - first) >= len(pile.blocks) - 1)

    def _older_blocks(self, pile: Pile) -> Array:
        return np.asarray(self.live[self.live < pile.blocks[0]])

    def _mirrors_older_blocks(self, pile: Pile) -> bool:
        """Return whether the pile has a few blocks for each older one of the same size, as optimiser state does."""
        older = Counter(self.history.size[self._older_blocks(pile)].tolist())
        own = Counter(self.history.size[pile.blocks].tolist())
        has_enough_models = sum(older[size] for size in own) >= _FEWEST_BLOCKS
        return has_enough_models and all(count <= _STATES_PER_PARAMETER * older[size] for size, count in own.items())

    # A snapshot has no tasks, so only its stacks and sizes can show what the rounds were.

    def _stayed_in_one_pass(self, pile: Pile) -> bool:
        """Return whether the pile grew within one pass through a model's layers."""
        stacks = [self.trace.stack(int(stack_id))[::-1] for stack_id in self._stacks_during(pile) if stack_id]
        shared = [frames[0] for frames in takewhile(lambda frames: len(set(frames)) == 1, zip(*stacks, strict=False))]
        if any(frame.function == "_call_impl" for stack in stacks for frame in stack):
            return len(stacks) > 1 and any(frame.function == "forward" for frame in shared)
        # Without PyTorch's own frames, a pass shows only as one line that keeps a good part of what it allocates, and
        # yet fewer blocks than the model has parameters.
        is_one_line = all(len(stack) == len(shared) or calls_a_module(stack[len(shared)]) for stack in stacks)
        allocated = int(np.count_nonzero(self.allocs >= pile.blocks[0]))
        kept = int(np.count_nonzero(self.live >= pile.blocks[0]))
        older_piles = [other for other in self.piles if other.blocks[-1] < pile.blocks[0]]
        parameters = sum(len(other.blocks) for other in older_piles if self._has_sizes_of_parameters(other))
        return is_one_line and 4 * kept >= allocated and len(pile.blocks) <= parameters

    def _has_sizes_of_parameters(self, pile: Pile) -> bool:
        """Return whether many of the pile's blocks are tiny beside the others, as biases are beside weights."""
        sizes = self.history.size[pile.blocks]
        return bool(4 * np.count_nonzero(sizes * _BIAS_TO_WEIGHT < sizes.max()) >= len(sizes))

    def _stacks_show_rounds(self, pile: Pile) -> bool:
        frames = self.trace.stack(pile.stack_id)
        if any(_LIBRARY_SETUP.search(f"{frame.file}:{frame.function}") for frame in frames):
            return False
        if self._stayed_in_one_pass(pile):
            return False
        if self._has_sizes_of_parameters(pile) and (
            self._mirrors_older_blocks(pile) or not self._has_frees_between(pile)
        ):
            return False
        is_inside_loop = self._failed_inside_loop(pile)
        is_long = len(pile.blocks) >= _FEWEST_BLOCKS_UNUSED
        if self._has_frees_between(pile):
            return is_inside_loop or is_long
        sounds_like_setup = any(_SETUP_FUNCTION.search(frame.function) for frame in frames)
        return is_inside_loop and is_long and not sounds_like_setup and not self._mirrors_older_blocks(pile)

    # A recorded run has its tasks, which show what each round did.

    @cached_property
    def _submissions(self) -> tuple[Array, Array]:
        """The times and the launch ids of the device's latest tasks."""
        start_ns, end_ns = self.history.time[[self.live[0], self.failure]].tolist()
        rows = queries.submissions(self.trace, self.device, start_ns, end_ns, _MOST_TASKS)
        times, launch_ids = np.array(rows, np.int64).reshape(-1, 2).T
        return times, launch_ids

    def _launches_during(self, pile: Pile) -> Array:
        times, launch_ids = self._submissions
        first, last = np.searchsorted(times, self.history.time[[pile.blocks[0], self.failure]])
        return np.asarray(launch_ids[first:last])

    def _counted(self, launch_ids: Array) -> list[tuple[Launch, int]]:
        distinct, counts = np.unique(launch_ids, return_counts=True)
        return [(self.trace.launch(i), count) for i, count in zip(distinct.tolist(), counts.tolist(), strict=True)]

    def _reads_of(self, launches: list[tuple[Launch, int]], blocks: Array) -> Counter[int]:
        """Return how often these launches read each address that lies in one of the blocks."""
        reads = Counter[int]()
        for launch, count in launches:
            for address in _device_inputs(launch):
                reads[address] += count
        by_address = blocks[np.argsort(self.history.address[blocks])]
        starts = self.history.address[by_address]
        edges = np.c_[starts, starts + self.history.actual[by_address]].ravel()
        is_inside = np.searchsorted(edges, list(reads), "right") % 2 == 1
        return Counter({address: reads[address] for address, inside in zip(reads, is_inside, strict=True) if inside})

    def _repeats_its_work(self, pile: Pile, launch_ids: Array) -> bool:
        """Return whether the second half of these launches does again what the first half did."""
        first_half, second_half = map(self._counted, np.array_split(launch_ids, 2))
        known_operators = {launch.plan.title for launch, _ in first_half}
        if _is_mostly_new([(launch.plan.title, count) for launch, count in second_half], known_operators):
            return False
        older = self._older_blocks(pile)
        if not _is_mostly_new(list(self._reads_of(second_half, older).items()), set(self._reads_of(first_half, older))):
            return True
        # Each round reads other buffers than the last. Those are the batches of a loop, unless the rounds also feed
        # each other, as layers with their weights do, or only keep something for each buffer, as an optimiser does.
        feeds_itself = 2 * len(self._reads_of(first_half + second_half, pile.blocks)) >= len(pile.blocks) - 1
        return not feeds_itself and not self._mirrors_older_blocks(pile)

    def _tasks_show_rounds(self, pile: Pile) -> bool:
        latest = pile.blocks[-_FEWEST_BLOCKS_UNUSED:]
        if queries.has_weights(self.trace, self.history.events["life"][latest].tolist()):
            return False
        launch_ids = self._launches_during(pile)
        launches = self._counted(launch_ids)
        is_inside_loop = self._failed_inside_loop(pile)
        is_long = len(pile.blocks) >= _FEWEST_BLOCKS_UNUSED
        computing = sum(count for launch, count in launches if _device_inputs(launch))
        if 2 * computing >= min(len(pile.blocks) - 1, len(launch_ids)) > 0:
            return (is_inside_loop or is_long) and self._repeats_its_work(pile, launch_ids)
        if not is_inside_loop or self._mirrors_older_blocks(pile):
            return False
        if not launches:
            return is_long or self._has_frees_between(pile)
        if any(launch.plan.title == "aten::uniform_" for launch, _ in launches):
            return False  # This is how PyTorch initialises the weights of a new layer.
        # A loop that only allocates and uploads is loading weights.
        used = sum(count for launch, count in launches if _uses_a_buffer(launch))
        has_activity = self._has_frees_between(pile) or 2 * used >= len(pile.blocks) - 1
        return has_activity and len(pile.blocks) >= _FEWEST_BLOCKS_ONLY_FILLED


def _is_mostly_new(counts: Sequence[tuple[object, int]], known: Container[object]) -> bool:
    new = sum(count for item, count in counts if item not in known)
    return 2 * new > sum(count for _, count in counts)


def find(trace: Trace, history: History, device: int | None, live: Array, failure: int) -> list[Pile]:
    """Return the piles among a device's live blocks that are leaks, at the failure with this index."""
    search = _Search(trace, history, device, live, failure)
    return [pile for pile in search.piles if search.is_leak(pile)]
