"""`torch.npu.make_graphed_callables`: a function or module whose forward and backward passes each replay a graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from npudbg.frontends.pytorch import graphs, streams
from npudbg.kernels.pytorch import private

__all__ = ["make_graphed_callables"]


class _Graphed:
    """One callable, with the tensors that its graphs read and write."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...], allows_unused: bool) -> None:
        self.function = function
        self._arguments = arguments
        self._allows_unused = allows_unused
        self._given = private.tree_leaves(arguments)
        if not all(isinstance(one, Tensor) for one in self._given):
            raise TypeError("The sample arguments of a graphed callable must all be tensors.")
        self._parameters = list(function.parameters()) if isinstance(function, torch.nn.Module) else []
        self._inputs = [*self._given, *self._parameters]
        self._forward = graphs.NPUGraph()
        self._backward = graphs.NPUGraph()

    def _gradients(self, outputs: Sequence[Tensor], output_gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Return the gradient of each input, or None for one that needs none."""
        pairs = [pair for pair in zip(outputs, output_gradients, strict=True) if pair[1] is not None]
        wanted = [one for one in self._inputs if one.requires_grad]
        if not (pairs and wanted):
            return [None] * len(self._inputs)
        roots, seeds = zip(*pairs, strict=True)
        found = iter(torch.autograd.grad(roots, wanted, seeds, allow_unused=self._allows_unused))
        return [next(found) if one.requires_grad else None for one in self._inputs]

    def warm_up(self) -> None:
        outputs = private.tree_leaves(self.function(*self._arguments))
        self._gradients(outputs, [torch.zeros_like(one) if one.requires_grad else None for one in outputs])

    def capture_forward(self, pool: Any) -> None:
        with graphs.graph(self._forward, pool):
            self._outputs, self._output_tree = private.tree_flatten(self.function(*self._arguments))

    def capture_backward(self, pool: Any) -> None:
        self._output_gradients = [torch.empty_like(one) if one.requires_grad else None for one in self._outputs]
        with graphs.graph(self._backward, pool):
            self._input_gradients = self._gradients(self._outputs, self._output_gradients)
        self._outputs = [output.detach() for output in self._outputs]

    def replay_forward(self, given: Sequence[Tensor]) -> tuple[Tensor, ...]:
        _copy_into(self._given, given)
        self._forward.replay()
        return tuple(output.detach() for output in self._outputs)

    def replay_backward(self, gradients: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
        _copy_into(self._output_gradients, gradients)
        self._backward.replay()
        return tuple(None if one is None else one.detach() for one in self._input_gradients)

    def __call__(self, *arguments: Any) -> Any:
        outputs = _Replay.apply(self, *private.tree_leaves(arguments), *self._parameters)
        return private.tree_unflatten(outputs, self._output_tree)


def _copy_into(captured: Sequence[Tensor | None], given: Sequence[Tensor]) -> None:
    for target, source in zip(captured, given, strict=False):
        if target is not None and target.data_ptr() != source.data_ptr():
            target.detach().copy_(source)


class _Replay(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, graphed: _Graphed, *inputs: Tensor) -> Any:
        context.graphed = graphed
        return graphed.replay_forward(inputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        return None, *context.graphed.replay_backward(gradients)


def _in_place_of(graphed: _Graphed) -> Any:
    """Return the graphed function, or the module with it as its `forward` while it stays in its mode of the capture."""
    module = graphed.function
    if not isinstance(module, torch.nn.Module):
        return graphed
    eager = module.forward
    was_training = module.training

    def forward(*arguments: Any, **keywords: Any) -> Any:
        return (graphed if module.training == was_training else eager)(*arguments, **keywords)

    module.forward = forward
    return module


def make_graphed_callables(
    callables: Any, sample_args: Any, num_warmup_iters: int = 3, allow_unused_input: bool = False, pool: Any = None
) -> Any:
    if torch.is_autocast_enabled("npu") and torch.is_autocast_cache_enabled():
        raise RuntimeError("make_graphed_callables does not support the autocast caching. Set `cache_enabled=False`.")
    is_one = not isinstance(callables, tuple)
    pairs = [(callables, sample_args)] if is_one else zip(callables, sample_args, strict=True)
    all_graphed = [_Graphed(function, arguments, allow_unused_input) for function, arguments in pairs]
    streams.synchronize()
    with streams.stream(streams.Stream()):
        for graphed in all_graphed:
            for _ in range(num_warmup_iters):
                graphed.warm_up()
    # Graphs that share a pool must be captured in the order in which they will run.
    pool = pool or graphs.graph_pool_handle()
    for graphed in all_graphed:
        graphed.capture_forward(pool)
    for graphed in reversed(all_graphed):
        graphed.capture_backward(pool)
    results = tuple(map(_in_place_of, all_graphed))
    return results[0] if is_one else results
