"""Times the labelling of 200 rows after a long instruction: `Engine.map`, and a loop over llama-cpp-python.

Run it with llama-cpp-python installed: python compare_labelling.py [MODEL] [ROUNDS]. The rows are the first lines of
docstrings in Python's library. Loading the model is not timed.
"""

import argparse
import inspect
import json
import statistics
import sys
import time
from typing import Literal

import llama_cpp
import pandas
import pydantic

import ggml_paged
from ggml_paged._bench import SMALL_MODEL, interleaved, ratios

ROWS, THREADS = 200, 2


class Label(pydantic.BaseModel):
    topic: Literal["text", "files", "numbers", "other"]
    returns_a_value: bool


def summaries():
    functions = (f for module in (inspect, argparse, statistics, pandas.Series) for f in vars(module).values())
    texts = dict.fromkeys(
        (inspect.getdoc(f) or "").partition("\n\n")[0][:300] for f in functions if inspect.isfunction(f)
    )
    return [text for text in texts if len(text) > 30][:ROWS]


INSTRUCTION = (
    "You label what a Python function does. Answer in JSON, with its topic and whether it returns a value. "
    f"This page shows the style of the library:\n\n{json.__doc__}"
)


def with_map(model, table):
    with ggml_paged.Engine(model, 8192, threads=THREADS) as engine:
        start = time.perf_counter()
        labelled = engine.map(table, "{summary}", 64, system=INSTRUCTION, json_schema=Label)
        return time.perf_counter() - start, list(labelled["topic"])


def with_a_loop(model, table, has_ram_cache):
    """llama-cpp-python always reuses the prefix of its last prompt. Its LlamaRAMCache also keeps earlier ones."""
    llama = llama_cpp.Llama(
        str(model), n_ctx=2048, n_threads=THREADS, n_threads_batch=THREADS, flash_attn=True, verbose=False
    )
    llama.set_cache(llama_cpp.LlamaRAMCache() if has_ram_cache else None)
    options = {
        "temperature": 0,
        "max_tokens": 64,
        "response_format": {"type": "json_object", "schema": Label.model_json_schema()},
    }
    start, topics = time.perf_counter(), []
    for summary in table["summary"]:
        reply = llama.create_chat_completion(
            [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": summary}], **options
        )
        topics.append(Label.model_validate_json(reply["choices"][0]["message"]["content"]).topic)
    return time.perf_counter() - start, topics


def main(name=SMALL_MODEL, rounds=3):
    model, table = ggml_paged.resolve_model(name), pandas.DataFrame({"summary": summaries()})
    sides = {
        "map": lambda: with_map(model, table),
        "loop": lambda: with_a_loop(model, table, False),
        "loop with LlamaRAMCache": lambda: with_a_loop(model, table, True),
    }
    seconds, topics = {side: [] for side in sides}, {}

    def best_loop():
        return min(list(sides)[1:], key=lambda side: seconds[side][0])

    for side in interleaved(list(sides), int(rounds), lambda: {"map", best_loop()}):
        elapsed, topics[side] = sides[side]()
        seconds[side].append(elapsed)
        print(f"{side}: {len(table)} rows in {elapsed:.1f} s", flush=True)
    same = sum(a == b for a, b in zip(topics["map"], topics[best_loop()], strict=True))
    print(f"over the {best_loop()}: {ratios(seconds[best_loop()], seconds['map'])}; {same} topics are the same")


if __name__ == "__main__":
    main(*sys.argv[1:])
