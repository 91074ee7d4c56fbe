"""Small programs. Each plants a bug, and is its own fixed twin when it gets `--fixed`."""

from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from npudbg.chips.catalog import DEFAULT_CHIP

_MODULES = {"media": "PIL"}
"""The module that shows an extra to be installed, where it has another name."""


class Demo(NamedTuple):
    """A demo's program, and the options that it runs with."""

    name: str
    file: str
    summary: str
    hint: str
    """What to press first, which the interface shows."""
    arguments: tuple[str, ...] = ()
    inject: tuple[str, ...] = ()
    hbm_bytes: int | None = None
    devices: int = 1
    chip: str = DEFAULT_CHIP
    needs: str | None = None
    """The extra without which it cannot run."""

    @property
    def can_run(self) -> bool:
        return self.needs is None or find_spec(_MODULES.get(self.needs, self.needs)) is not None

    @property
    def path(self) -> Path:
        return Path(__file__).parent / self.file


_FIXED = ("--fixed",)


def _twins(name: str, file: str, summary: str, shown: str, needs: str | None = None) -> tuple[Demo, Demo]:
    """Return a demo whose bug is a finding, and its fixed twin. `shown` says what the Findings tab shows of it."""
    fixed = Demo(
        f"{name}-fixed", file, "Its fixed twin.", "Press 4: the checks find nothing.", arguments=_FIXED, needs=needs
    )
    return Demo(name, file, summary, f"Press 4 for {shown}.", needs=needs), fixed


TOUR = "tour"
"""The demo that opens with the guided tour, and that runs when none is named."""
DEMOS = {
    demo.name: demo
    for demo in (
        Demo(TOUR, "tour.py", "A guided tour: follow error 507035 back to its cause. Start here.", ""),
        Demo(
            "tour-fixed", "tour.py", "Its fixed twin.", "Press c: it runs to the end with no fault.", arguments=_FIXED
        ),
        Demo(
            "serve",
            "serve.py",
            "Two threads and three streams classify batches of tokens. It is correct.",
            "Press n to step. Uploads, kernels and downloads overlap, and events order them.",
            arguments=_FIXED,
        ),
        Demo(
            "stale-read",
            "serve.py",
            "The same server, reading its results without waiting for them.",
            "Press 4: ptr_to_bytes comes before the D2H copy that it needs has ended.",
        ),
        Demo(
            "bad-index",
            "bad_index.py",
            "Error 507035 at a sync, long after the token id that caused it.",
            "Press c to run to the fault, then o to see who wrote the bad index.",
        ),
        Demo(
            "bad-index-fixed",
            "bad_index.py",
            "Its fixed twin.",
            "Press c: it runs to the end with no fault.",
            arguments=_FIXED,
        ),
        Demo(
            "nan",
            "nan.py",
            "A hand-made softmax in float16 prints NaN, with no error.",
            "Type :break nonfinite, press c, then x to see the first Inf.",
        ),
        Demo(
            "nan-fixed",
            "nan.py",
            "Its fixed twin.",
            "Type :break nonfinite and press c: nothing stops it.",
            arguments=_FIXED,
        ),
        Demo(
            "fatal-fault",
            "retry.py",
            "An injected ECC error stops the device, and the program retries in vain.",
            "Press 3 for the crash dump of the whole device.",
            inject=("ecc@op=MatMul,nth=3",),
        ),
        Demo(
            "fatal-fault-fixed",
            "retry.py",
            "Its fixed twin, which resets the device and does the batch again.",
            "The fault still happens. After it, the work starts again on new streams.",
            arguments=_FIXED,
            inject=("ecc@op=MatMul,nth=3",),
        ),
        Demo(
            "fragmentation",
            "fragmentation.py",
            "Out of memory with most of the device free.",
            "Press 3 for the verdict, then enter for the map at that moment.",
            hbm_bytes=288 << 20,
        ),
        Demo(
            "fragmentation-fixed",
            "fragmentation.py",
            "Its fixed twin.",
            "Press 2, then P for the peak.",
            arguments=_FIXED,
            hbm_bytes=288 << 20,
        ),
        Demo("leak", "leak.py", "A loop that forgets one free.", "Press 3 for the verdict.", hbm_bytes=64 << 20),
        Demo(
            "leak-fixed", "leak.py", "Its fixed twin.", "Press 2 for the memory.", arguments=_FIXED, hbm_bytes=64 << 20
        ),
        *_twins("race", "race.py", "Two streams with no event between them. This run is lucky.", "both accesses"),
        *_twins("cpp-race", "cpp_race/main.cpp", "C++ refills a buffer that a kernel may still read.", "both lines"),
        *_twins("refill", "refill.py", "The host refills a pinned buffer that an upload still needs.", "the write"),
        *_twins("early-free", "early_free.py", "A free that comes before its kernel has run.", "the four lines"),
        *_twins("hang", "hang.py", "A reset clears the record that the next wait needs.", "the chain of waits"),
        *_twins("ascend-c", "add.asc", "An Ascend C kernel that frees a tensor before its last use.", "the hazard"),
        *_twins("missing-flag", "missing_flag.py", "A kernel that computes before its load has arrived.", "the hazard"),
        *_twins(
            "wrong-stride",
            "wrong_stride.py",
            "A decoded JPEG is read with other strides than it has, and comes out skewed.",
            "both layouts. Then step with n, and press x to see each picture",
            "media",
        ),
        *_twins(
            "record-stream",
            "record_stream.py",
            "PyTorch reuses a batch's memory while another stream still reads it.",
            "the free and the reuse",
            "torch",
        ),
        Demo(
            "paged-serving",
            "paged_serving.py",
            "A PyTorch server with a paged cache, experts and a graph forgets a block.",
            "Press c to run to the fault, then o to see who wrote the bad block id.",
            needs="torch",
        ),
        Demo(
            "paged-serving-fixed",
            "paged_serving.py",
            "Its fixed twin, whose tokens are the CPU's.",
            "Press n to step through the graph's fused operators, and 5 for their times.",
            arguments=_FIXED,
            needs="torch",
        ),
        Demo(
            "poisoned-request",
            "poisoned_request.py",
            "A batching server gets one bad request, which fails alone.",
            "Press c for the fault and its node, x for the input, and 5 for the latencies.",
        ),
        Demo(
            "poisoned-request-fixed",
            "poisoned_request.py",
            "Its fixed twin.",
            "Each request is a span: queued, batched, run. Press 5 for the latencies.",
            arguments=_FIXED,
        ),
        Demo(
            "data-parallel",
            "data_parallel.py",
            "Four ranks sum their gradients only after the backward pass.",
            "Press 5 for the exposed communication, and 7 for the links.",
            devices=4,
        ),
        Demo(
            "data-parallel-fixed",
            "data_parallel.py",
            "Its twin, which sums each layer's while the next computes.",
            "Press F to unfold the devices, and 7 for the links.",
            arguments=_FIXED,
            devices=4,
        ),
        Demo(
            "mismatch",
            "mismatch.py",
            "One rank has an empty batch and skips an AllReduce. A card would hang.",
            "Press 4 for the ranks side by side.",
            devices=4,
        ),
        Demo(
            "mismatch-fixed",
            "mismatch.py",
            "Its fixed twin.",
            "Press 7 for the collectives.",
            arguments=_FIXED,
            devices=4,
        ),
        *(
            twin._replace(devices=2)
            for twin in _twins(
                "rank-hang",
                "rank_hang.py",
                "In a DDP job, only rank 0 calls an all-reduce. A card would hang for half an hour.",
                "the line of each rank",
                "torch",
            )
        ),
        Demo(
            "affinity-off",
            "affinity.py",
            "Two chains of kernels go to two dies in turn, far from their data.",
            "Press 5 for the advice, and 7 for the traffic.",
            devices=2,
            chip="Ascend910_9391",
        ),
        Demo(
            "affinity-on",
            "affinity.py",
            "The same work, placed by cost.",
            "Step to a kernel with n: its details say why it ran there.",
            arguments=_FIXED,
            devices=2,
            chip="Ascend910_9391",
        ),
        Demo(
            "double-buffer",
            "double_buffer.py",
            "One kernel with single and with double buffering.",
            "Step to a kernel with n, and press i to see its pipes. Then compare the other.",
        ),
    )
}
