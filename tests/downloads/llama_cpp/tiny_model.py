"""Writes a Llama of two layers with random weights, using the `gguf` package that comes with llama.cpp's sources."""

import gguf
import numpy as np

WIDTH, HIDDEN, HEADS, KEY_HEADS, LAYERS, WORDS = 128, 256, 4, 2, 2, 200
_NORMAL, _UNKNOWN, _CONTROL, _BYTE = 1, 2, 3, 6


def _add_vocabulary(writer):
    special = {"<unk>": _UNKNOWN, "<s>": _CONTROL, "</s>": _CONTROL}
    of_bytes = {f"<0x{value:02X}>": _BYTE for value in range(256)}
    tokens = special | of_bytes | {f"\u2581w{number}": _NORMAL for number in range(WORDS)}
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_token_scores([0.0] * len(tokens))
    return len(tokens)


def write(path):
    random = np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(256)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_block_count(LAYERS)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KEY_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    count = _add_vocabulary(writer)

    def matrix(rows, columns):
        return (random.standard_normal((rows, columns)) * 2 / columns**0.5).astype(np.float16)

    output = matrix(count, WIDTH)
    output[:-WORDS] = 0  # It says only words, so it never ends early.
    tensors = {"token_embd": matrix(count, WIDTH), "output_norm": np.ones(WIDTH, np.float32), "output": output}
    of_keys = WIDTH // HEADS * KEY_HEADS
    shapes = {"attn_q": (WIDTH, WIDTH), "attn_k": (of_keys, WIDTH), "attn_v": (of_keys, WIDTH)}
    shapes |= {"attn_output": (WIDTH, WIDTH), "ffn_gate": (HIDDEN, WIDTH), "ffn_up": (HIDDEN, WIDTH)}
    shapes |= {"ffn_down": (WIDTH, HIDDEN)}
    for layer in range(LAYERS):
        tensors |= {f"blk.{layer}.{name}": matrix(*shape) for name, shape in shapes.items()}
        tensors |= {f"blk.{layer}.{name}": np.ones(WIDTH, np.float32) for name in ("attn_norm", "ffn_norm")}
    for name, values in tensors.items():
        writer.add_tensor(f"{name}.weight", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
