"""Runs in llama-cpp-python's environment: MODEL OUTPUT.npz FLASH_ATTENTION [EARLIER_OUTPUT.npz].

It saves greedy tokens, and the logits along the earlier run's tokens, or along its own.
"""

import ctypes
import sys

import llama_cpp
import numpy as np

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "Once upon a time, in a village by the sea, " * 12,
    "Explain why the sky is blue.",
]
NEW_TOKENS = 64


class Stats(ctypes.Structure):
    _fields_ = (("paged_layers", ctypes.c_int32), ("stock_layers", ctypes.c_int32), ("op_runs", ctypes.c_int64))


def main(model, output, flash_attention, earlier=None):
    llm = llama_cpp.Llama(model, n_ctx=512, logits_all=True, flash_attn=flash_attention == "1", verbose=False)
    tokens, logits = [], []
    for index, text in enumerate(PROMPTS):
        prompt = llm.tokenize(text.encode())
        llm.reset()
        tokens.append([token for _, token in zip(range(NEW_TOKENS), llm.generate(prompt, temp=0), strict=False)])
        forced = np.load(earlier)["tokens"][index].tolist() if earlier else tokens[-1]
        llm.reset()
        llm.eval(prompt)
        llm.load_state(llm.save_state())
        for token in forced:
            logits.append(llm.scores[llm.n_tokens - 1].copy())
            llm.eval([token])
    stats = Stats()
    get_stats = llama_cpp.llama_cpp._lib.ggml_paged_llama_get_stats
    assert get_stats(ctypes.c_void_p(llm.ctx), ctypes.byref(stats), ctypes.c_size_t(ctypes.sizeof(stats))) == 0
    np.savez(output, tokens=tokens, logits=np.reshape(logits, (len(PROMPTS), NEW_TOKENS, -1)), op_runs=stats.op_runs)


main(*sys.argv[1:])
