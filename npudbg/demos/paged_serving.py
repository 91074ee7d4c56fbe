"""A server decodes two requests at a time, with a paged cache, a mixture of experts and a captured graph.

It gives a request its next block of the cache one step too late.
"""

import sys

import torch
import torch_npu
from torch.nn import functional

WORDS, WIDTH, HEADS, EXPERTS, CHOSEN = 50, 32, 2, 4, 2
HEAD_WIDTH = WIDTH // HEADS
BATCH, BLOCKS, BLOCK_SIZE, LONGEST = 2, 6, 4, 8
PROMPTS = [[3, 14, 15], [9, 2], [6, 5, 35, 8]]
NEW_TOKENS = 4

torch.manual_seed(0)
shapes = {
    "embedding": (WORDS, WIDTH),
    "qkv": (WIDTH, 3 * WIDTH),
    "router": (WIDTH, EXPERTS),
    "up": (EXPERTS, WIDTH, 2 * WIDTH),
    "down": (EXPERTS, WIDTH, WIDTH),
    "head": (WIDTH, WORDS),
}
on_cpu = {name: (torch.randn(shape) / 4).half().float() for name, shape in shapes.items()}
weights = {name: values.half().npu() for name, values in on_cpu.items()}
gamma = torch.ones(WIDTH, dtype=torch.float16, device="npu")
keys, values = torch.empty(2, BLOCKS, BLOCK_SIZE, HEADS, HEAD_WIDTH, dtype=torch.float16, device="npu")
tokens = torch.zeros(BATCH, dtype=torch.int64, device="npu")
slots = torch.zeros(BATCH, dtype=torch.int32, device="npu")
block_table = torch.zeros(BATCH, LONGEST // BLOCK_SIZE, dtype=torch.int32, device="npu")


def mixture_of_experts(x: torch.Tensor) -> torch.Tensor:
    shares, experts, _ = torch_npu.npu_moe_gating_top_k_softmax(x @ weights["router"], None, CHOSEN)
    rows, places, ends, _ = torch_npu.npu_moe_init_routing_v2(
        x, experts, expert_num=EXPERTS, expert_tokens_num_flag=True
    )
    groups = {"group_list": ends, "group_type": 0, "split_item": 2}
    (rows,) = torch_npu.npu_grouped_matmul([rows], [weights["up"]], **groups)
    (rows,) = torch_npu.npu_grouped_matmul([torch_npu.npu_swiglu(rows)], [weights["down"]], **groups)
    return torch_npu.npu_moe_finalize_routing(rows, None, None, None, shares, places, None, 2)


def decode() -> torch.Tensor:
    """Return the logits for the next token of each request. The graph's updates give the real lengths."""
    x = weights["embedding"][tokens]
    projected = torch_npu.npu_rms_norm(x, gamma)[0] @ weights["qkv"]
    query, key, value = projected.view(BATCH, 3, HEADS, HEAD_WIDTH).unbind(1)
    torch_npu._npu_reshape_and_cache(key, value, keys, values, slots)
    attended, _ = torch_npu.npu_fused_infer_attention_score(
        query.reshape(BATCH, 1, WIDTH),
        keys.flatten(2),
        values.flatten(2),
        block_table=block_table,
        block_size=BLOCK_SIZE,
        actual_seq_lengths_kv=[LONGEST] * BATCH,
        num_heads=HEADS,
        scale=HEAD_WIDTH**-0.5,
    )
    normalised, _, x = torch_npu.npu_add_rms_norm(x, attended[:, 0], gamma)
    return (x + mixture_of_experts(normalised)) @ weights["head"]


def by_the_formula(text: list[int]) -> torch.Tensor:
    """Return the logits for the token after a text, on the CPU, with no cache and no fused operator."""
    x = on_cpu["embedding"][text]
    query, key, value = (
        (functional.rms_norm(x, [WIDTH]) @ on_cpu["qkv"]).view(-1, 3, HEADS, HEAD_WIDTH).permute(1, 2, 0, 3)
    )
    x = x[-1] + functional.scaled_dot_product_attention(query[:, -1:], key, value).flatten()
    normalised = functional.rms_norm(x, [WIDTH])
    for share, expert in zip(*(normalised @ on_cpu["router"]).softmax(0).topk(CHOSEN), strict=True):
        gate, up = (normalised @ on_cpu["up"][expert]).chunk(2)
        x = x + share * (functional.silu(gate) * up) @ on_cpu["down"][expert]
    return x @ on_cpu["head"]


class Request:
    def __init__(self, prompt: list[int]) -> None:
        self.text = list(prompt)
        self.final_length = len(prompt) + NEW_TOKENS
        self.position = 0
        self.blocks: list[int] = [free_blocks.pop()]

    def make_room(self) -> None:
        room = len(self.blocks) * BLOCK_SIZE
        needed = self.position + 1 if "--fixed" in sys.argv else self.position
        if needed > room:
            self.blocks.append(free_blocks.pop())


def step(running: list[Request]) -> torch.Tensor:
    """Run the graph on the next token of each request. A place in the batch that is free has the slot -1."""
    new_tokens, new_slots, lengths = [0] * BATCH, [-1] * BATCH, [0] * BATCH
    table = torch.full(block_table.shape, -1, dtype=torch.int32)
    for place, request in enumerate(running):
        request.make_room()
        table[place, : len(request.blocks)] = torch.tensor(request.blocks)
        block, row = divmod(request.position, BLOCK_SIZE)
        new_tokens[place] = request.text[request.position]
        new_slots[place] = int(table[place, block]) * BLOCK_SIZE + row
        lengths[place] = request.position + 1
    tokens.copy_(torch.tensor(new_tokens))
    slots.copy_(torch.tensor(new_slots, dtype=torch.int32))
    block_table.copy_(table)
    graph.update([{"actual_seq_lengths_kv": lengths}])
    graph.replay()
    return logits.cpu().float()


graph = torch.npu.NPUGraph()
with torch.npu.graph(graph, auto_dispatch_capture=True):
    logits = decode()

free_blocks = list(range(BLOCKS))
waiting = list(PROMPTS)
running: list[Request] = []
while waiting or running:
    while waiting and len(running) < BATCH:
        running.append(Request(waiting.pop(0)))
    for request, found in zip(list(running), step(running), strict=False):
        request.position += 1
        expected = by_the_formula(request.text[: request.position])
        torch.testing.assert_close(found, expected, atol=0.05, rtol=0.01)
        if request.position == len(request.text):
            assert found.argmax() == expected.argmax()
            request.text.append(int(found.argmax()))
        if len(request.text) == request.final_length:
            print(request.text, "as on the CPU")
            running.remove(request)
            free_blocks += request.blocks
