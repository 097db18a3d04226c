"""Writes a model that follows a script, in the chat template of Qwen3, so that tool calls and reasoning can be tested.

It thinks, and calls add(2, 3). If the prompt has a tool's result, it gives the answer instead. Each phrase is a token.
"""

import gguf
import numpy as np
from gguf.vocab import bytes_to_unicode

from support import stock_tree
from tiny_models import _write

THOUGHT, ARGUMENTS, ANSWER = "A sum needs the tool.", '{"a": 2, "b": 3}', "It is five."
CALL = ["<think>", f"\n{THOUGHT}\n", "</think>", "\n\n", "<tool_call>", '\n{"name": "', 'add", "arguments": ']
CALL += [f"{ARGUMENTS}}}\n", "</tool_call>"]
PHRASES = ["<|im_end|>", "<|im_start|>", "<tool_response>", ANSWER, *CALL]

NUMBERS = {"type": "object", "properties": {name: {"type": "integer"} for name in "ab"}, "required": ["a", "b"]}
ADD = {"type": "function", "function": {"name": "add", "description": "Adds two numbers.", "parameters": NUMBERS}}
HALT = {"type": "function", "function": {"name": "halt", "description": "Stops.", "parameters": {"type": "object"}}}
QUESTION = [{"role": "user", "content": "What is 2 + 3?"}]

WIDTH = 32
BYTE, SAW_RESULT = len(PHRASES), len(PHRASES) + 1  # Each phrase has a dimension of its own, and all bytes share one.


def token_of(phrase):
    return 256 + PHRASES.index(phrase)


def _weights():
    embeddings = np.zeros((256 + len(PHRASES), WIDTH), np.float32)
    embeddings[:256, BYTE] = 1
    embeddings[256:, : len(PHRASES)] = np.eye(len(PHRASES))

    # Attention is uniform, so its output shows whether any token of the prompt was a tool's result.
    values, attention_output = np.zeros((2, WIDTH, WIDTH), np.float32)
    values[0, PHRASES.index("<tool_response>")] = 1
    attention_output[SAW_RESULT, 0] = 400

    output = np.zeros_like(embeddings)
    output[token_of(CALL[0]), BYTE] = 12
    output[token_of(ANSWER), [BYTE, SAW_RESULT]] = 6, 12
    for phrase, after in [*zip(CALL, [*CALL[1:], "<|im_end|>"], strict=True), (ANSWER, "<|im_end|>")]:
        output[token_of(after), PHRASES.index(phrase)] = 500
    output[ord("}")] = 0.1  # Off the script, the model closes what a grammar lets it close.
    output[[ord('"'), token_of("</tool_call>")]] += 0.05
    output[token_of("<|im_end|>")] += 0.2

    zeros = dict.fromkeys(("attn_q", "attn_k", "ffn_up", "ffn_gate", "ffn_down"), np.zeros_like(values))
    ones = np.ones(WIDTH, np.float32)
    layer = zeros | {"attn_v": values, "attn_output": attention_output, "attn_norm": ones, "ffn_norm": ones}
    return {f"blk.0.{name}": tensor for name, tensor in layer.items()} | {
        "token_embd": embeddings,
        "output": output,
        "output_norm": ones,
    }


def write_scripted_model(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(4096)
    writer.add_block_count(1)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_chat_template((stock_tree() / "models/templates/Qwen-Qwen3-0.6B.jinja").read_text(encoding="utf-8"))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*map(bytes_to_unicode().get, range(256)), *PHRASES])
    kinds = gguf.TokenType
    is_special = [phrase.startswith(("<|", "<tool_call", "</tool_call")) for phrase in PHRASES]
    writer.add_token_types(
        [kinds.NORMAL] * 256 + [kinds.CONTROL if each else kinds.USER_DEFINED for each in is_special]
    )
    writer.add_token_merges(["~ ~"])
    writer.add_bos_token_id(token_of("<|im_start|>"))
    writer.add_eos_token_id(token_of("<|im_end|>"))
    for name, tensor in _weights().items():
        writer.add_tensor(f"{name}.weight", tensor)
    return _write(writer, path)
