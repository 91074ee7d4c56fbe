"""The fused operators other than attention, under the npudbg plugin. The truth is each formula, on the CPU."""

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from torch.utils._pytree import tree_leaves, tree_map_only

from npudbg.kernels.pytorch import fused


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def run(name, /, *arguments, **keywords):
    arguments, keywords = tree_map_only(torch.Tensor, lambda x: x.npu(), (arguments, keywords))
    return tree_map_only(torch.Tensor, lambda x: x.cpu(), getattr(torch_npu, name)(*arguments, **keywords))


def close(found, truth, tolerance=1e-5):
    for one, other in zip(tree_leaves(found), tree_leaves(truth), strict=True):
        torch.testing.assert_close(one.cpu(), other, atol=tolerance, rtol=tolerance)


def at_most_one_apart(found, truth):
    assert found.dtype == torch.int8
    torch.testing.assert_close(found.float(), truth.float().clamp(-128, 127), atol=0.51, rtol=0)


def with_gradients(on_npu, on_cpu, *shapes):
    given = [torch.randn(shape, requires_grad=True) for shape in shapes]
    moved = [one.detach().npu().requires_grad_() for one in given]
    found, truth = on_npu(*moved), on_cpu(*given)
    close(found, truth)
    for results in (found, truth):
        sum(result.sin().sum() for result in tree_leaves(results)).backward()
    close([one.grad for one in moved], [one.grad for one in given], 1e-4)


def test_each_is_an_operator_of_the_dispatcher_that_a_trace_may_run_again():
    listed = (Path(fused.__file__).parents[1] / "fused_operators.txt").read_text()
    names = {name.removeprefix("npu::").partition(".")[0] for name in fused.OPERATORS}
    assert {line for line in listed.splitlines() if not line.startswith("#")} == names
    for name in names - {"npu_fusion_attention_backward", "npu_moe_token_permute_grad"}:
        assert getattr(torch_npu, name) is getattr(torch.ops.npu, name)
        assert getattr(torch_npu, name).default.namespace == "npu"
    assert not hasattr(torch_npu, "npu_no_such_operator")
    assert torch_npu.npu_swiglu(torch.empty(3, 8, device="meta")).shape == (3, 4)
    assert torch_npu.npu_format_cast.default is torch.ops.npu.npu_format_cast.default
    with pytest.raises(NotImplementedError, match="npu_swiglu needs tensors on the npu"):
        torch_npu.npu_swiglu(torch.ones(3, 8))


def test_norms():
    def add_norm(a, b, gamma):
        return F.rms_norm(a + b, (4, 8), gamma, 1e-6), a + b

    with_gradients(lambda *given: torch_npu.npu_add_rms_norm(*given)[::2], add_norm, (3, 4, 8), (3, 4, 8), (4, 8))
    with_gradients(lambda x: torch_npu.npu_swiglu(x, 0), lambda x: F.silu(x[:2]) * x[2:], (4, 3))
    x, gamma = torch.randn(3, 8).half(), torch.randn(8)
    rstd = (x.float().square().mean(-1, keepdim=True) + 0.1).rsqrt()
    close(run("npu_rms_norm", x, gamma, 0.1), ((x * rstd * gamma).half(), rstd))


@pytest.mark.parametrize("activate_left", [False, True])
@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_geglu(approximate, activate_left):
    def formula(x):
        value, gate = reversed(x.chunk(2, -1)) if activate_left else x.chunk(2, -1)
        return value * F.gelu(gate, approximate=approximate)

    with_gradients(lambda x: torch_npu.npu_geglu(x, -1, int(approximate == "tanh"), activate_left)[0], formula, (3, 8))


def test_other_activations_and_norms():
    mask = torch.ones(1, 1, 4, 4, dtype=torch.bool).triu(1)
    with_gradients(
        lambda x: torch_npu.npu_scaled_masked_softmax(x, mask.npu(), 0.5),
        lambda x: (x * 0.5).masked_fill(mask, -math.inf).softmax(-1),
        (2, 3, 4, 4),
    )
    with_gradients(torch_npu.fast_gelu, lambda x: x / (1 + (-1.702 * x).exp()), (9,))
    x, gamma = torch.randn(3, 8), torch.randn(8)
    close(run("npu_gemma_rms_norm", x, gamma)[0], F.rms_norm(x, (8,), 1 + gamma, 1e-6))


def test_other_spellings_of_atens_operators():
    with_gradients(lambda x: torch_npu.npu_gelu(x, approximate="tanh"), torch.nn.GELU("tanh"), (9,))
    with_gradients(torch_npu.npu_silu, F.silu, (9,))
    with_gradients(torch_npu.npu_linear, F.linear, (2, 3), (4, 3), (4,))
    x = torch.randn(2, 6)
    close(run("npu_dtype_cast", x, torch.float16), x.half())
    close(run("npu_confusion_transpose", x, (1, 0), (3, 4), True), x.T.reshape(3, 4))
    close(run("npu_confusion_transpose", x, (1, 0), (3, 4), False), x.reshape(3, 4).T)


def by_halves(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def test_rotary_embeddings():
    def by_pairs(x, cos, sin):
        return x * cos + torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (4, 2))) * 1j).flatten(-2) * sin

    shapes = (2, 3, 4, 8), (1, 3, 1, 8), (1, 3, 1, 8)
    with_gradients(torch_npu.npu_rotary_mul, by_halves, *shapes)
    with_gradients(lambda *given: torch_npu.npu_rotary_mul(*given, "interleave"), by_pairs, *shapes)
    q, k, cos, sin = (torch.randn(2, 3, heads, 64) for heads in (4, 2, 1, 1))
    moved = q.npu(), k.npu()
    results = torch_npu.npu_apply_rotary_pos_emb(*moved, cos.npu(), sin.npu())
    assert results[0] is moved[0]
    close(moved, (by_halves(q, cos, sin), by_halves(k, cos, sin)))
    x, cos, sin = (one.transpose(1, 2).half() for one in (q, cos, sin))
    reordered = x.unflatten(-1, (32, 2)).mT.flatten(-2)
    close(run("npu_interleave_rope", x, cos, sin), by_halves(reordered, cos, sin), 5e-3)


def test_top_k_top_p():
    logits = torch.tensor([[0.1, 0.2, 0.3, 0.4]] * 3).log()
    found = run("npu_top_k_top_p", logits, torch.tensor([1.0, 0.6, 0.0]), torch.tensor([3, 4, 2]).int())
    close(found, logits.masked_fill(torch.tensor([[1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 1, 0]]).bool(), -math.inf))


def test_caches():
    key, value, slots = torch.randn(3, 2, 16).half(), torch.randn(3, 2, 16).half(), torch.tensor([6, -1, 1]).int()
    truth = torch.zeros(2, 8, 2, 16).half()
    truth[:, [6, 1]] = torch.stack([key, value])[:, [0, 2]]
    plain, tiled = torch.zeros(2, 2, 4, 2, 16).half().npu(), torch.zeros(2, 2, 2, 4, 16).half().npu()
    torch_npu.npu_scatter_pa_kv_cache(key.npu(), value.npu(), *plain, slots.npu(), cache_mode="Norm")
    torch_npu.npu_scatter_pa_kv_cache(key.npu(), value.npu(), *tiled, slots.npu())
    close(plain.flatten(1, 2), truth)
    close(tiled.transpose(2, 3).flatten(1, 2), truth)
    table, truth = torch.zeros(3, 4, 2).npu(), torch.zeros(3, 4, 2)
    truth[2, 1], truth[0, 3] = 1.0, 2.0
    updates = torch.tensor([[1.0, 1], [2, 2]]).npu()
    assert torch_npu.npu_scatter_nd_update_(table, torch.tensor([[2, 1], [0, 3]]).npu(), updates) is table
    close(table, truth)


def test_gating():
    x, bias = torch.randn(5, 8), torch.randn(8)
    top = x.softmax(1).topk(3)
    row_idx = torch.tensor([[j * 5 + t for j in range(3)] for t in range(5)]).int()
    close(run("npu_moe_gating_top_k_softmax", x, None, 3), (top.values, top.indices.int(), row_idx))
    options = {"k_group": 2, "group_count": 4, "group_select_mode": 1, "norm_type": 1, "routed_scaling_factor": 2.5}
    weights, experts, scores = run("npu_moe_gating_top_k", x, 3, bias=bias, **options)
    close(scores, x.sigmoid())
    for token, biased in enumerate((x.sigmoid() + bias).tolist()):
        groups = sorted(range(4), key=lambda group: -sum(biased[2 * group : 2 * group + 2]))[:2]
        chosen = sorted((e for e in range(8) if e // 2 in groups), key=lambda e: -biased[e])[:3]
        assert experts[token].tolist() == chosen
        close(weights[token], scores[token, chosen] / scores[token, chosen].sum() * 2.5)


EXPERTS = torch.tensor([[2, 0], [1, 2], [3, 2]]).int()
ORDER = [1, 2, 0, 3, 5, 4]
INVERSE = [2, 0, 1, 3, 5, 4]
TOKENS = [0, 1, 0, 1, 2, 2]


@pytest.mark.parametrize("kept", [None, 4])
def test_permute_and_unpermute(kept):
    def on_npu(x, probs):
        rows, inverse = torch_npu.npu_moe_token_permute(x, EXPERTS.npu(), kept)
        assert inverse.tolist() == INVERSE
        return rows, torch_npu.npu_moe_token_unpermute(rows.square(), inverse, probs)

    def on_cpu(x, probs):
        is_kept = torch.tensor(INVERSE).view(3, 2) < (kept or 6)
        return x[TOKENS[:kept]], x.square() * (probs * is_kept).sum(1, keepdim=True)

    with_gradients(on_npu, on_cpu, (3, 4), (3, 2))


def test_routing():
    x = torch.randn(3, 4)

    def route(**options):
        return run("npu_moe_init_routing_v2", x, EXPERTS, expert_num=5, expert_tokens_num_flag=True, **options)

    rows, row_idx, counts, _ = route()
    close(rows, x[TOKENS])
    assert (row_idx.tolist(), counts.tolist()) == (INVERSE, [1, 2, 5, 6, 6])
    _, row_idx, counts, _ = route(row_idx_type=1, expert_tokens_num_type=2)
    assert (row_idx.tolist(), counts.tolist()) == (ORDER, [[0, 1], [1, 1], [2, 3], [3, 1], [0, 0]])
    rows, row_idx, counts, scales = route(active_expert_range=[2, 4], expert_tokens_num_type=1, quant_mode=1)
    assert (row_idx.tolist(), counts.tolist()) == ([0, -1, -1, 1, 3, 2], [3, 1])
    close(scales[:4], x[[0, 1, 2, 2]].abs().amax(1) / 127)
    at_most_one_apart(rows[:4], x[[0, 1, 2, 2]] / scales[:4, None])
    rows, row_idx, _, _ = route(drop_pad_mode=1, expert_capacity=2)
    close(rows, F.pad(x, (0, 0, 0, 1))[torch.tensor([[0, 3], [1, 3], [0, 1], [2, 3], [3, 3]])])
    assert row_idx.tolist() == [4, 0, 2, 5, 6, -1]


@pytest.mark.parametrize("mode", range(4))
def test_finalize_routing(mode):
    rows, skip, bias, scales = torch.randn(6, 4), torch.randn(3, 4), torch.randn(4, 4), torch.rand(3, 2)
    places = [-1 if mode % 2 and place == 3 else place for place in INVERSE]
    truth = 2 * skip
    for t in range(3):
        for j in range(2):
            if (place := places[t * 2 + j if mode > 1 else j * 3 + t]) >= 0:
                truth[t] += scales[t, j] * (rows[place] + bias[EXPERTS[t, j]])
    close(
        run("npu_moe_finalize_routing", rows, skip, skip, bias, scales, torch.tensor(places).int(), EXPERTS, mode),
        truth,
    )


def test_grouped_matmul():
    x, weight, bias = torch.randn(6, 4), torch.randn(3, 4, 5), torch.randn(3, 5)
    parts = [x[:2] @ weight[0] + bias[0], x[:0] @ weight[1], x[2:] @ weight[2] + bias[2]]
    for kind, groups in enumerate(([2, 2, 6], [2, 0, 4], [[0, 2], [2, 4], [0, 0]])):
        options = {"group_list": torch.tensor(groups), "group_list_type": kind, "split_item": 2, "group_type": 0}
        close(run("npu_grouped_matmul", [x], [weight], bias=[bias], **options), [torch.cat(parts)])
    close(run("npu_grouped_matmul", [x], list(weight), bias=list(bias), group_list=[2, 2, 6], group_type=0), parts)
    close(run("npu_grouped_matmul", [x[:2], x[2:]], [weight[0], weight[2]], bias=[bias[0], bias[2]]), parts[::2])
    dy = torch.randn(6, 5)
    found = run("npu_grouped_matmul", [x.T], [dy], group_list=torch.tensor([2, 2, 6]), split_item=3, group_type=2)
    close(found, [torch.stack([x[:2].T @ dy[:2], torch.zeros(4, 5), x[2:].T @ dy[2:]])])
    x, weight, per_token = (x * 20).to(torch.int8), (weight * 20).to(torch.int8), torch.rand(6) / 100
    options = {"group_list": torch.tensor([2, 2, 6]), "split_item": 2, "group_type": 0, "output_dtype": torch.float16}
    found = run("npu_grouped_matmul", [x], [weight], scale=[bias], per_token_scale=[per_token], **options)
    truth = torch.stack(
        [x[t].float() @ weight[e].float() * bias[e] * per_token[t] for t, e in enumerate([0, 0, 2, 2, 2, 2])]
    )
    close(found, [truth.half()], 2e-3)


def test_quantising():
    x, smooth = torch.randn(2, 3, 8).half(), torch.rand(8).half()
    found, scale = run("npu_dynamic_quant", x, smooth_scales=smooth)
    close(scale, (x.float() * smooth).abs().amax(-1) / 127)
    at_most_one_apart(found, x.float() * smooth / scale[..., None])
    assert run("npu_dynamic_quant", x * 0)[0].abs().sum() == 0
    scales, zeros = torch.tensor([0.1, 0.01, 0.001]), torch.tensor([1.0, -2, 3])
    at_most_one_apart(run("npu_quantize", x, scales, zeros, torch.qint8), x / scales[:, None] + zeros[:, None])
    at_most_one_apart(run("npu_quantize", x, smooth * 50, None, torch.qint8, -1, False), x.float() * (smooth * 50))

    x, by_weight, by_token, by_result = (
        torch.randint(-99, 99, (5, 8)).int(),
        torch.rand(2, 8),
        torch.rand(5),
        torch.rand(2, 4),
    )
    options = {"weight_scale": by_weight, "activation_scale": by_token, "quant_scale": by_result, "quant_mode": 1}
    found, scale = run("npu_dequant_swiglu_quant", x, group_index=torch.tensor([2, 3]), **options)
    rows = x * by_weight[[0, 0, 1, 1, 1]] * by_token[:, None]
    rows = rows[:, :4] * F.silu(rows[:, 4:]) * by_result[[0, 0, 1, 1, 1]]
    close(scale, rows.abs().amax(1) / 127)
    at_most_one_apart(found, rows / scale[:, None])


def test_products():
    a, b = torch.randint(-128, 127, (2, 3, 16), dtype=torch.int8), torch.randint(-128, 127, (16, 4), dtype=torch.int8)
    scale, per_token, bias, exact = (
        torch.rand(4) / 100,
        torch.rand(3),
        torch.randint(999, (4,)).int(),
        a.int() @ b.int(),
    )
    at_most_one_apart(run("npu_quant_matmul", a, b, scale, offset=per_token[:1]), exact * scale + per_token[0])
    close(run("npu_quant_matmul", a, b, scale, bias=bias, output_dtype=torch.int32), exact + bias)
    found = run("npu_quant_matmul", a, b, scale, pertoken_scale=per_token, bias=bias.half(), output_dtype=torch.float16)
    close(found, (exact * scale * per_token[:, None] + bias).half(), 2e-3)
    x, weight = torch.randn(5, 2, 3), torch.randn(2, 3, 4)
    found = run("npu_transpose_batchmatmul", x, weight, perm_x1=(1, 0, 2), perm_y=(1, 0, 2))
    close(found, torch.einsum("mbk,bkn->mbn", x, weight))


ONES = torch.ones(4, 8)


@pytest.mark.parametrize(
    ("name", "arguments", "text"),
    [
        ("npu_rms_norm", (ONES, ONES[0, :1]), r"gamma has the shape \[1\], but must equal the last axes of \[4, 8\]"),
        ("npu_rms_norm", (ONES, ONES[0].half()), "gamma is float16, but must be float32.*ERR01002 OPS invalid type"),
        ("npu_add_rms_norm", (ONES, ONES.half(), ONES[0]), "x2 is float16, but x1 is float32"),
        ("npu_swiglu", (ONES[:, :3],), "halves dimension -1, but its size is 3"),
        ("npu_rotary_mul", (ONES, ONES, ONES), "must have 3 or 4 dimensions"),
        ("npu_apply_rotary_pos_emb", [ONES.view(1, 4, 1, 8)] * 4, "must be 64 or 128"),
        ("npu_scatter_nd_update_", (ONES, torch.tensor([1]), ONES[0]), "needs two dimensions"),
        ("npu_moe_token_unpermute", (ONES, torch.arange(4)), "sorted_indices is int64, but must be int32"),
        ("npu_moe_gating_top_k", (ONES, 9), "k is 9, but must be from 1 to 8"),
        ("npu_grouped_matmul", ([ONES], [ONES]), "cannot be multiplied"),
        ("npu_dynamic_quant", (ONES,), "input is float32, but must be float16 or bfloat16"),
        ("npu_quant_matmul", (ONES, ONES, ONES), "x1 is float32, but must be int8"),
    ],
)
def test_a_card_refuses(name, arguments, text):
    with pytest.raises(RuntimeError, match=f"(?s)^{name}: .*{text}"):
        run(name, *arguments)
