"""A call as a kernel of the runtime. Nothing here imports PyTorch until a task is computed."""

from collections.abc import Sequence
from functools import cache

from npudbg.kernels.operator import Foreign, Problem
from npudbg.kernels.pytorch.calls import Call
from npudbg.kernels.pytorch.indexed import indexing_of
from npudbg.kernels.tensors import Array

MISSING = "that needs PyTorch, which is not installed. Install it with: pip install 'npudbg[torch]'"


def kernel_of(call: Call) -> Foreign:
    def run(problem: Problem, inputs: Sequence[Array | None], targets: Sequence[Array]) -> Sequence[Array]:
        from npudbg.kernels.pytorch import evaluation

        return evaluation.run(call, inputs, targets, problem.numbers)

    weights = tuple(one.output for one in call.tensors() if one.is_weight and one.output is not None)
    return Foreign(run, indexing=indexing_of(call), weights=weights, call=call if call.is_pure else None)


@cache
def has_pytorch() -> bool:
    try:
        import torch  # noqa: F401
    except ImportError:
        return False
    return True


def facts() -> dict[str, str]:
    """Return what decides the last bits of PyTorch's floats in this process, as a trace's `meta` has it."""
    import torch

    arithmetic = f"PyTorch {torch.__version__} with {torch.backends.cpu.get_cpu_capability()}"
    return {"pytorch": arithmetic, "pytorch_threads": str(torch.get_num_threads())}


def imitate(thread_count: int | None) -> str:
    """Compute with as many threads as a recorded run did, since sums depend on that. Return the arithmetic here."""
    import torch

    if thread_count and thread_count != torch.get_num_threads():
        torch.set_num_threads(thread_count)
    return facts()["pytorch"]
