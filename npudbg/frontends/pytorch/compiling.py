"""`torch.compile`, which checks its arguments and wraps the model as usual, and then runs it operator by operator."""

import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch

from npudbg.kernels.pytorch import private

_NOTE = "torch.compile runs eagerly here. Values are the same, but a card's fused kernels, times and memory differ."


def as_it_is(graph: Any, example_inputs: Any, **options: Any) -> Any:
    """The backends `npu`, `npugraph_ex` and `npugraphs`."""
    return graph.forward


@cache
def _turn_eager() -> None:
    print(f"npudbg: {_NOTE}", file=sys.stderr)
    torch.compiler.set_stance("force_eager")


def run_eagerly() -> None:
    original = torch.compile

    @wraps(original)
    def compile(model: Callable[..., Any] | None = None, *, backend: Any = None, **options: Any) -> Any:
        if options.get("mode") is not None and options.get("options") is not None:
            return original(model, backend=backend, **options)  # PyTorch refuses that.
        if isinstance(backend, str):
            private.look_up_backend(backend)
        if not options.get("disable"):
            _turn_eager()
        return original(model, backend="eager", disable=options.get("disable", False))

    torch.compile = compile
