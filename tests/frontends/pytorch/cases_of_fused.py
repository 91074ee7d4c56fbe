"""Fused operators on shared caches, with bad indices, and with masks. A case's name ends in what it gives."""

from functools import partial

import torch
import torch_npu


def ints(values):
    return torch.tensor(values, dtype=torch.int32).npu()


def halves(*shape):
    return torch.ones(shape, dtype=torch.float16, device="npu")


WRITES = {
    "reshape_and_cache": lambda cache, new, slots: torch_npu._npu_reshape_and_cache(new, new, *cache, slots),
    "scatter_pa_kv_cache": lambda cache, new, slots: torch_npu.npu_scatter_pa_kv_cache(
        new, new, *cache, slots, cache_mode="Norm"
    ),
    "scatter_nd_update_": lambda cache, new, slots: torch_npu.npu_scatter_nd_update_(
        cache[0].view(16, 1, 16), slots[:, None], new
    ),
}
READS = {
    "infer_attention": lambda cache, table, length: torch_npu.npu_fused_infer_attention_score(
        halves(1, 1, 16), *cache.flatten(3), block_table=table, block_size=4, actual_seq_lengths_kv=[length]
    ),
    "paged_attention": lambda cache, table, length: torch_npu._npu_paged_attention(
        halves(1, 1, 16), *cache, 1, 1, 1.0, table, torch.tensor([length], dtype=torch.int32), halves(1, 1, 16)
    ),
}


def on_two_streams(write, read, length):
    """One stream writes the second row of block 1, which is the sixth token of the sequence that the other reads."""
    cache, new, slots, table = halves(2, 4, 4, 1, 16), halves(1, 1, 16), ints([5]), ints([[3, 1]])
    torch.npu.synchronize()
    with torch.npu.Stream():
        WRITES[write](cache, new, slots)
    READS[read](cache, table, length)
    torch.npu.synchronize()


def failing(launch):
    return lambda: launch(halves(2, 4, 4, 1, 16))


def with_mask(is_inverted):
    query, mask = halves(1, 1, 8, 16), torch.ones(2048, 2048, dtype=torch.bool).triu(1) ^ is_inverted
    torch_npu.npu_fusion_attention(query, query, query, 1, "BNSD", atten_mask=mask.npu(), sparse_mode=3)


def past_what_was_written():
    cache = torch.empty(2, 4, 4, 1, 16, dtype=torch.float16, device="npu")
    WRITES["reshape_and_cache"](cache, halves(1, 1, 16), ints([4]))
    READS["infer_attention"](cache, ints([[1, 2]]), 2)
    torch.npu.synchronize()


def top_k():
    torch_npu.npu_top_k_top_p(torch.arange(8.0).view(2, 4).npu(), None, ints([1, 2])).softmax(1).cpu()


PAIRS = [(write, "infer_attention") for write in WRITES] + [("reshape_and_cache", "paged_attention")]
FAULT = ": error out-of-bounds"
CASES = {f"{pair}, five tokens: ": partial(on_two_streams, *pair, 5) for pair in PAIRS}
CASES |= {f"{pair}, six tokens: error stream-race": partial(on_two_streams, *pair, 6) for pair in PAIRS}
CASES |= {
    f"block_table: index in3[0, 1] = 4{FAULT}": failing(
        lambda cache: READS["infer_attention"](cache, ints([[0, 4]]), 5)
    ),
    f"block_table: index in3[0, 0] = -1{FAULT}": failing(
        lambda cache: READS["paged_attention"](cache, ints([[-1]]), 1)
    ),
    f"slot_indices: index in2[0] = 16{FAULT}": failing(
        lambda cache: WRITES["reshape_and_cache"](cache, halves(1, 1, 16), ints([16]))
    ),
    f"indices: index in0[0, 0] = 16{FAULT}": failing(
        lambda cache: WRITES["scatter_nd_update_"](cache, halves(1, 1, 16), ints([16]))
    ),
    f"group_list: index in2[1] = 9{FAULT}": failing(
        lambda cache: torch_npu.npu_grouped_matmul(
            [halves(4, 16)], [halves(2, 16, 4)], group_list=ints([1, 9]).long(), split_item=2, group_type=0
        )
    ),
    "a length past what was written: warning uninitialized-read": past_what_was_written,
    "the triangle: ": partial(with_mask, False),
    "an inverted triangle: error bad-mask": partial(with_mask, True),
    "logits that are filtered out: ": top_k,
}
