"""The fused attention operators, under the npudbg plugin. The truth is the formula, in float64 on the CPU."""

import math

import pytest
import torch
import torch.nn.functional as F
import torch_npu

TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
FROM_BNSD = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def close(found, truth, tolerance=1e-4):
    torch.testing.assert_close(found.cpu().double(), truth.double(), atol=tolerance, rtol=tolerance)


def scores_of(q, k, scale, visible=None, bias=0):
    scores = (q.double() @ k.double().repeat_interleave(q.shape[-3] // k.shape[-3], -3).mT + bias) * scale
    return scores if visible is None else scores.masked_fill(~visible, -math.inf)


def formula(q, k, v, scale, visible=None, bias=0):
    return scores_of(q, k, scale, visible, bias).softmax(-1) @ v.double().repeat_interleave(
        q.shape[-3] // v.shape[-3], -3
    )


def band(rows, columns, lowest, highest):
    return torch.ones(rows, columns, dtype=torch.bool).triu(lowest).tril(highest)


def with_gradients(on_npu, on_cpu, *given):
    given = [one.requires_grad_() for one in given]
    moved = [one.detach().npu().requires_grad_() for one in given]
    found, truth = on_npu(*moved), on_cpu(*given)
    close(found.detach(), truth.detach())
    for result in (found, truth):
        result.sin().sum().backward()
    for one, other in zip(moved, given, strict=True):
        close(one.grad, other.grad)


@pytest.mark.parametrize("layout", FROM_BNSD)
def test_training_in_each_layout_with_grouped_heads_a_bias_and_a_mask(layout):
    shaped, hidden = FROM_BNSD[layout], torch.rand(2, 1, 5, 7) > 0.7
    hidden[..., 0] = False

    def on_npu(q, k, v, bias):
        options = {"pse": bias, "atten_mask": hidden.npu(), "scale": 0.3}
        return torch_npu.npu_fusion_attention(shaped(q), shaped(k), shaped(v), 4, layout, **options)[0]

    shapes = (2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 6), (1, 4, 5, 7)
    with_gradients(on_npu, lambda q, k, v, b: shaped(formula(q, k, v, 0.3, ~hidden, b)), *map(torch.randn, shapes))


@pytest.mark.parametrize(
    ("options", "visible"),
    [
        ({"sparse_mode": 2}, band(150, 300, -300, 0)),
        ({"sparse_mode": 3}, band(150, 300, -300, 150)),
        ({"sparse_mode": 4, "pre_tockens": 20, "next_tockens": 3}, band(150, 300, 130, 153)),
        ({"sparse_mode": 6, "prefix": [200]}, band(150, 300, -300, 150) | (torch.arange(300) < 200)),
    ],
)
def test_sparse_modes(options, visible):
    q, k, v = torch.randn(1, 1, 150, 4), torch.randn(1, 1, 300, 4), torch.randn(1, 1, 300, 4)
    mask = torch.cat([TRIANGLE, TRIANGLE[:1024]]) if "prefix" in options else TRIANGLE
    found = torch_npu.npu_fusion_attention(q.npu(), k.npu(), v.npu(), 1, "BNSD", atten_mask=mask.npu(), **options)
    scores = scores_of(q, k, 1, visible)
    close(found[0], formula(q, k, v, 1, visible))
    close(found[1], scores.amax(-1, keepdim=True).expand(1, 1, 150, 8))
    close(found[1] + found[2].log(), scores.logsumexp(-1, keepdim=True).expand(1, 1, 150, 8))


def test_packed_sequences_attend_only_to_themselves():
    def on_npu(q, k, v):
        ends = {"actual_seq_qlen": (2, 2, 6), "actual_seq_kvlen": (3, 3, 9)}
        return torch_npu.npu_fusion_attention(q, k, v, 2, "TND", atten_mask=TRIANGLE.npu(), sparse_mode=3, **ends)[0]

    def on_cpu(q, k, v):
        q, k, v = (x.transpose(0, 1) for x in (q, k, v))
        first = formula(q[:, :2], k[:, :3], v[:, :3], 1, band(2, 3, -9, 1))
        return torch.cat([first, formula(q[:, 2:], k[:, 3:], v[:, 3:], 1, band(4, 6, -9, 2))], 1).transpose(0, 1)

    with_gradients(on_npu, on_cpu, torch.randn(6, 2, 8), torch.randn(9, 1, 8), torch.randn(9, 1, 8))


def test_a_sink_takes_a_share_of_each_row():
    def on_cpu(q, sink):
        return (
            torch.cat([scores_of(q, q, 1), sink.view(1, 2, 1, 1).expand(1, 2, 3, 1)], -1).softmax(-1)[..., :3]
            @ q.double()
        )

    def on_npu(q, sink):
        return torch_npu.npu_fusion_attention(q, q, q, 2, "BNSD", sink=sink)[0]

    with_gradients(on_npu, on_cpu, torch.randn(1, 2, 3, 4), torch.randn(2))


def test_dropout_follows_from_the_seed_and_the_gradient_drops_the_same():
    q, identity = torch.randn(1, 1, 64, 64).npu() / 8, torch.eye(64).view(1, 1, 64, 64).npu().requires_grad_()
    out, peak, total, _, seed, offset, count = torch_npu.npu_fusion_attention(q, q, identity, 1, "BNSD", keep_prob=0.75)
    weights = scores_of(q.cpu(), q.cpu(), 1).softmax(-1)
    kept = out.detach().cpu() != 0
    assert count == 64 * 64
    assert 0.7 < kept.float().mean() < 0.8
    close(out.detach(), weights * kept / 0.75)
    out.sum().backward()
    close(identity.grad, (weights * kept / 0.75).mT @ torch.ones(64, 64).double())
    saved = {"softmax_max": peak, "softmax_sum": total, "attention_in": out.detach(), "seed": seed, "offset": offset}
    with torch.no_grad():
        by_hand = torch_npu.npu_fusion_attention_grad(
            q, q, identity, torch.ones_like(q), 1, "BNSD", keep_prob=0.75, **saved
        )
        again = torch_npu.npu_fusion_attention(q, q, identity, 1, "BNSD", keep_prob=0.75)[0]
    assert len(by_hand) == 5
    close(by_hand[2], identity.grad.cpu())
    assert not torch.equal(again.cpu() != 0, kept)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (
            lambda: {"atten_mask": torch.ones(8, 8).bool().npu(), "sparse_mode": 3},
            r"must have \[2048, 2048\].*ERR01001",
        ),
        (lambda: {"atten_mask": torch.ones(8, 8).npu()}, "atten_mask is float32, but must be bool or uint8.*ERR01002"),
        (lambda: {"atten_mask": torch.ones(1, 1, 1, 8).bool().npu()}, "atten_mask has the shape"),
        (lambda: {"key": torch.ones(1, 4, 8, 16).half().npu()}, "key is float16, but query is float32"),
        (lambda: {"key": torch.ones(1, 3, 8, 16).npu()}, "4 heads are no multiple of the key's 3"),
        (lambda: {"head_num": 3}, "head_num is 3, but query has 4 heads"),
        (lambda: {"input_layout": "BHSD"}, "input_layout is 'BHSD'.*ERR01003"),
        (lambda: {"keep_prob": 0.0}, "keep_prob is 0.0"),
        (lambda: {"padding_mask": torch.ones(1).npu()}, "padding_mask.*ERR01007"),
    ],
)
def test_a_card_refuses(change, text):
    q = torch.ones(1, 4, 8, 16).npu()
    arguments = {"query": q, "key": q, "value": q, "head_num": 4, "input_layout": "BNSD"}
    with pytest.raises(RuntimeError, match=f"(?s)npu_fusion_attention: .*{text}"):
        torch_npu.npu_fusion_attention(**arguments | change())


def test_pytorchs_attention_keeps_the_scores_only_with_a_float_mask():
    q = torch.randn(1, 8, 128, 4).npu().requires_grad_()
    kept_bytes = []
    for mask in (torch.ones(128, 128, dtype=torch.bool).npu(), torch.zeros(128, 128).npu()):
        before = torch.npu.memory_allocated()
        out = F.scaled_dot_product_attention(q, q, q, mask)
        kept_bytes.append(torch.npu.memory_allocated() - before)
        close(out.detach(), formula(*[q.detach().cpu()] * 3, 0.5))
        del out
    assert kept_bytes[0] < 8 * 128 * 128 * 4 <= kept_bytes[1]


@pytest.mark.parametrize(
    "mask", [None, torch.rand(2, 1, 1, 5) > -1, band(3, 5, 0, 2), band(3, 5, 0, 2).expand(4, 3, 5)]
)
def test_pytorchs_attention_with_narrower_values(mask):
    def attend(q, k, v):
        options = {"is_causal": True} if mask is None else {"attn_mask": mask.to(q.device)}
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)

    with_gradients(attend, attend, torch.randn(2, 4, 3, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 6))


@pytest.mark.parametrize("layout", ["BSH", "BSND", "BNSD", "BNSD_BSND"])
def test_serving_with_lengths(layout):
    given, result = FROM_BNSD[layout.split("_")[0]], FROM_BNSD[layout.split("_")[-1]]
    q, k, v = torch.randn(2, 4, 3, 16).half(), torch.randn(2, 2, 9, 16).half(), torch.randn(2, 2, 9, 16).half()
    out, sums = torch_npu.npu_fused_infer_attention_score(
        *(given(x).npu() for x in (q, k, v)),
        atten_mask=TRIANGLE.npu(),
        actual_seq_lengths_kv=[9, 5],
        num_heads=4,
        num_key_value_heads=2,
        scale=0.25,
        input_layout=layout,
        sparse_mode=3,
        softmax_lse_flag=True,
    )
    visible = torch.stack([band(3, 9, -9, 6), band(3, 9, -9, 2)])[:, None]
    close(out, result(formula(q, k, v, 0.25, visible)), 3e-3)
    close(sums, scores_of(q, k, 0.25, visible).logsumexp(-1, keepdim=True))


def test_the_older_forms_for_prefill_and_decode():
    q, k, v = (torch.randn(2, heads, 6, 16).half() for heads in (4, 2, 2))
    options = {"num_heads": 4, "num_key_value_heads": 2, "scale_value": 0.25, "input_layout": "BNSD"}
    causal = band(6, 6, -6, 0)
    found = torch_npu.npu_prompt_flash_attention(q.npu(), k.npu(), v.npu(), atten_mask=(~causal).npu(), **options)
    close(found, formula(q, k, v, 0.25, causal), 5e-3)
    found = torch_npu.npu_prompt_flash_attention(q.npu(), k.npu(), v.npu(), **options)
    close(found, formula(q, k, v, 0.25), 5e-3)
    last = q[:, :, -1:].contiguous()
    found = torch_npu.npu_incre_flash_attention(last.npu(), k.npu(), v.npu(), actual_seq_lengths=[4, 4], **options)
    close(found, formula(last, k[:, :, :4], v[:, :, :4], 0.25), 5e-3)
    with pytest.raises(RuntimeError, match="must have one token for each sequence"):
        torch_npu.npu_incre_flash_attention(q.npu(), k.npu(), v.npu(), **options)


def test_one_query_ignores_the_sparse_mode_and_adds_the_ropes_product():
    q, k, q_rope, k_rope = (torch.randn(2, 2, s, d).bfloat16() for s, d in ((1, 8), (6, 8), (1, 64), (6, 64)))
    out, sums = torch_npu.npu_fused_infer_attention_score_v2(
        q.npu(),
        k.npu(),
        k.npu(),
        query_rope=q_rope.npu(),
        key_rope=k_rope.npu(),
        atten_mask=TRIANGLE.npu(),
        sparse_mode=2,
        num_query_heads=2,
        softmax_scale=0.1,
        input_layout="BNSD",
    )
    close(out, formula(q, k, k, 0.1, None, q_rope.double() @ k_rope.double().mT), 2e-2)
    assert sums.tolist() == [0]


def paged(lengths, block_size):
    """Return the keys and values of each sequence, their caches with all other rows unwritten, and the block table."""
    table = torch.tensor([[5, 2, -1], [3, 99, 99]], dtype=torch.int32)
    keys, values = ([torch.randn(length, 2, 16).half() for length in lengths] for _ in "kv")
    slots = [int(table[at, p // block_size]) * block_size + p % block_size for at in (0, 1) for p in range(lengths[at])]
    caches = [torch.empty(6, block_size, 2, 16, dtype=torch.float16, device="npu") for _ in "kv"]
    torch_npu._npu_reshape_and_cache(
        torch.cat(keys).npu(), torch.cat(values).npu(), *caches, torch.tensor(slots).int().npu()
    )
    return [x.transpose(0, 1) for x in keys], [x.transpose(0, 1) for x in values], caches, table.npu()


@pytest.mark.parametrize("heads_first", [False, True])
def test_paged_prefill_and_decode_in_one_call(heads_first):
    keys, values, caches, table = paged([130, 7], 128)
    caches = [cache.transpose(1, 2) if heads_first else cache.flatten(2) for cache in caches]
    q = torch.randn(4, 4, 16).half()
    options = {"atten_mask": TRIANGLE.npu(), "sparse_mode": 3, "block_table": table, "block_size": 128}
    options |= {"actual_seq_lengths": [3, 4], "actual_seq_lengths_kv": [130, 7], "input_layout": "TND"}
    options |= {"num_heads": 4, "num_key_value_heads": 2, "scale": 0.25}
    first = formula(q[:3].transpose(0, 1), keys[0], values[0], 0.25, band(3, 130, -200, 127))
    truth = torch.cat([first, formula(q[3:].transpose(0, 1), keys[1], values[1], 0.25)], 1).transpose(0, 1)
    close(torch_npu.npu_fused_infer_attention_score(q.npu(), *caches, **options)[0], truth, 3e-3)
    workspace = torch_npu._npu_fused_infer_attention_score_get_max_workspace(q.npu(), *caches, **options)
    out = [torch.empty_like(q, device="npu"), torch.empty(1, dtype=q.dtype, device="npu")]
    torch_npu.npu_fused_infer_attention_score.out(q.npu(), *caches, **options, workspace=workspace, out=out)
    close(out[0], truth, 3e-3)


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_paged_attention_with_its_lengths_on_either_side(device):
    keys, values, caches, table = paged([6, 3], 4)
    q, out = torch.randn(2, 4, 16).half(), torch.empty(2, 4, 16, dtype=torch.float16, device="npu")
    lengths = torch.tensor([6, 3], dtype=torch.int32).to(device)
    torch_npu._npu_paged_attention(q.npu(), *caches, 2, 4, 0.25, table, lengths, out)
    close(out, torch.stack([formula(q[at, :, None], keys[at], values[at], 0.25)[:, 0] for at in (0, 1)]), 3e-3)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"actual_seq_lengths_kv": None}, "needs the length of each"),
        ({"actual_seq_lengths_kv": [13, 1]}, "holds 13, but a sequence has room for 0 to 12"),
        ({"block_size": 8}, "block_size is 8, but key's blocks have 4 rows"),
        ({"antiquant_mode": 1}, "does not simulate the argument antiquant_mode"),
    ],
)
def test_a_card_refuses_a_paged_call(change, text):
    _, _, caches, table = paged([6, 3], 4)
    options = {"block_table": table, "block_size": 4, "actual_seq_lengths_kv": [6, 3], "num_heads": 2}
    with pytest.raises(RuntimeError, match=text):
        q = torch.ones(2, 1, 32).half().npu()
        torch_npu.npu_fused_infer_attention_score(q, *(cache.flatten(2) for cache in caches), **options | change)
