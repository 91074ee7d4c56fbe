"""Puts the fused operators into `torch_npu`, and does for them what must happen on the host before a launch.

Their kernels are in `npudbg.kernels.pytorch.fused`, and reach the npu as any other operator does.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from npudbg.frontends.pytorch.other_spellings import SPELLINGS
from npudbg.kernels.pytorch import fused, private
from npudbg.kernels.pytorch.fused import attention
from npudbg.kernels.pytorch.fused.definition import Call, Refusal, require

_ONLY_FOR_AUTOGRAD = ("npu_fusion_attention_backward", "npu_moe_token_permute_grad")
_OFFSET_STEP = 4
_WORKSPACE_BYTES = 512
"""The kernels need no workspace here, but programs pass one on, and may test that it is there."""


def _draw(device: torch.device) -> tuple[int, int]:
    """Return a seed and an offset from the device's generator."""
    generator = torch.npu.default_generators[device.index] if device.type == "npu" else None
    if generator is None:
        return int(torch.randint(1 << 62, (), device="cpu")), 0
    offset = generator.get_offset() + _OFFSET_STEP  # A seed and an offset that are both 0 mean that none was given.
    generator.set_offset(offset)
    return generator.initial_seed() % (1 << 63), offset


def _fusion_attention(name: str, call: Call) -> tuple[Any, ...]:
    count = 0
    if call.keep_prob < 1:
        count = attention.score_count(call)
        if call.dropout_mask is None and not (call.seed or call.offset or call.query.is_meta):
            call.seed, call.offset = _draw(call.query.device)
    out, peak, total = fused.overload(f"{name}.seeded")(**vars(call))
    return out, peak, total, out.new_empty(0), call.seed, call.offset, count


def _infer_attention_out(name: str, call: Call) -> tuple[Tensor, ...]:
    arguments = vars(call)
    del arguments["workspace"]
    results = tuple(arguments.pop("out"))
    require(len(results) == 2, f"out must list the result and the softmax's lse, but has {len(results)} tensors")
    fused.overload(name.replace(".out", ".into"))(attention_out=results[0], softmax_lse=results[1], **arguments)
    return results


def _paged_attention(name: str, call: Call) -> None:
    """Launch with the lengths where they are. Servers keep them on the host, where they are read at once."""
    del call.workspace
    is_on_host = call.context_lens.is_cpu
    if is_on_host:
        require(call.context_lens.dim() == 1, "context_lens must have one dimension")
        call.context_lens = call.context_lens.tolist()
    fused.overload(f"{name}.on_host" if is_on_host else f"{name}.on_device")(**vars(call))


def _workspace(_: str, call: Call) -> Tensor:
    return call.query.new_empty(_WORKSPACE_BYTES, dtype=torch.uint8)


_ON_THE_HOST: dict[str, Callable[[str, Call], Any]] = {
    "npu_fusion_attention": _fusion_attention,
    "npu_fused_infer_attention_score.out": _infer_attention_out,
    "npu_fused_infer_attention_score_v2.out": _infer_attention_out,
    "_npu_fused_infer_attention_score_get_max_workspace": _workspace,
    "_npu_fused_infer_attention_score_v2_get_max_workspace": _workspace,
    "_npu_paged_attention": _paged_attention,
    "_npu_paged_attention_get_workspace": _workspace,
}


def _run_on_the_host(schema: str, body: Callable[[Call], Any], /, *arguments: Any, **keywords: Any) -> Any:
    try:
        return body(fused.bind(schema, arguments, keywords))
    except Refusal as error:
        raise fused.refusal(schema, error) from None


def _signature(schema: str) -> inspect.Signature:
    parameters = []
    for argument in private.parse_schema(schema).arguments:
        kind = inspect.Parameter.KEYWORD_ONLY if argument.kwarg_only else inspect.Parameter.POSITIONAL_OR_KEYWORD
        default = argument.default_value if argument.has_default_value() else inspect.Parameter.empty
        parameters.append(inspect.Parameter(argument.name, kind, default=default))
    return inspect.Signature(parameters)


@cache
def members() -> dict[str, Any]:
    """Register the operators, and return those that programs call, by name."""
    library = fused.define()
    for schema in SPELLINGS:
        library.define(schema)
    for schema in (*fused.FRONTS, *SPELLINGS):
        name = schema.partition("(")[0]
        body = SPELLINGS.get(schema) or partial(_ON_THE_HOST[name], name)
        library.impl(name, partial(_run_on_the_host, schema, body), "CompositeImplicitAutograd")
    found = {}
    for schema in (*fused.FRONTS, *SPELLINGS, *(operator.schema for operator in fused.OPERATORS.values())):
        name = schema.partition("(")[0]
        if "." not in name and name not in _ONLY_FOR_AUTOGRAD:
            found[name] = getattr(torch.ops.npu, name)
            found[name].__signature__ = _signature(schema)
    return found
