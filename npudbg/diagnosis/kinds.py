"""The kinds of findings with what each means, and the allocators that an out-of-memory message can come from."""

WORKSPACE_POOL = "operator workspace"
MINDSPORE_POOL = "MindSpore"

KINDS = {
    "stream-race": "Two accesses to the same bytes, one of them a write, that nothing orders",
    "host-race": "The host touches pinned memory that a task in flight uses",
    "use-after-free": "Memory is freed while a use of it is not ordered before the free, or is used afterwards",
    "bad-free": "A free of something that is not a live allocation of that kind",
    "out-of-bounds": "An operand runs past its buffer, an index past its table, or a kernel's tensor is misplaced",
    "host-dereference": "Native code on the host follows a device pointer",
    "uninitialized-read": "A task reads device or on-chip memory that nothing has written",
    "leak": "Memory, streams or events that the program never gives back",
    "deadlock": "No host thread and no stream can make progress",
    "collective-mismatch": "Ranks differ in a collective's operation, count, type or order, or one never calls",
    "replica-drift": "Weights that the ranks of a data-parallel job should hold alike come to differ",
    "no-context": "A call from a thread that has no live context",
    "wrong-context": "A call on a stream of another context",
    "sync-in-capture": "A call waits for a stream that is being captured into a graph, and so runs nothing",
    "resource-exhausted": "A device has no stream, event or notify left",
    "pipe-hazard": "Inside a kernel, two pipes or two blocks use the same bytes, one writes, and nothing orders them",
    "lost-tail": "DataCopy rounds its length down to 32 bytes, and nothing else moves the rest",
    "overflow": "A kernel overflows or clamps its results, or an Inf or NaN reaches a model's weights or outputs",
    "bad-mask": "Attention in a sparse mode gets another mask than the triangle that the kernel counts on",
    "bad-picture": "DVPP refuses a picture or its buffer, or a picture is read with another layout than it has",
    "out-of-memory": "An allocation fails",
    "device-fault": "A task fails for a reason that no other kind covers",
    "unseen-error": "A task fails, and no call ever returns its code to the program",
}
