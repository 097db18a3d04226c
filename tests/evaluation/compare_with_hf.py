"""Times lm-evaluation-harness on the engine and on its `hf` model, and checks the server's answers against both.

It needs torch, transformers and accelerate, and is not part of the tests. docs/benchmarks.md has its figures.
"""

import random
import statistics
import time

import datasets
import lm_eval
import numpy as np
from lm_eval.api.registry import get_model

from ggml_paged import resolve_model
from ggml_paged._models.resolve import DEFAULT_MODEL
from ggml_paged._server import local_server
from ggml_paged.evaluation import PagedLM

ITEMS, SHOTS, ROUNDS = 25, 5, 3

KINDS = {
    "an animal": "otter giraffe salmon sparrow beetle leopard walrus lizard",
    "a fruit": "apricot mango cherry papaya lemon quince banana melon",
    "a tool": "hammer chisel wrench pliers shovel trowel mallet drill",
    "a country": "Norway Peru Kenya Japan Canada Egypt Chile Nepal",
    "a metal": "copper zinc nickel titanium silver cobalt tungsten iron",
    "a musical instrument": "violin oboe trumpet harp cello flute banjo piano",
}


def make_items(count, seed):
    draw, items = random.Random(seed), []
    for _ in range(count):
        kinds, right = draw.sample(sorted(KINDS), 4), draw.randrange(4)
        choices = [draw.choice(KINDS[kind].split()) for kind in kinds]
        question = f"Question: Which of these is {kinds[right]}: {', '.join(choices)}?\nAnswer:"
        items.append({"question": question, "choices": choices, "right": right})
    return datasets.Dataset.from_list(items)


TASK = {
    "task": "kinds",
    "custom_dataset": lambda **_: {"test": make_items(ITEMS, 0), "train": make_items(SHOTS, 1)},
    "test_split": "test",
    "fewshot_split": "train",
    "fewshot_config": {"sampler": "first_n"},
    "num_fewshot": SHOTS,
    "output_type": "multiple_choice",
    "doc_to_text": "question",
    "doc_to_choice": "choices",
    "doc_to_target": "right",
}


def evaluate(model):
    """Returns the seconds that the model's own work takes, the accuracy, and every choice's log-likelihood."""
    score, seconds = model.loglikelihood, []

    def timed(requests):
        start = time.perf_counter()
        results = score(requests)
        seconds.append(time.perf_counter() - start)
        return results

    model.loglikelihood = timed
    report = lm_eval.simple_evaluate(model, tasks=[dict(TASK)], bootstrap_iters=0)
    logprobs = [float(choice[0]) for sample in report["samples"]["kinds"] for choice in sample["filtered_resps"]]
    return sum(seconds), report["results"]["kinds"]["acc,none"], np.array(logprobs)


def hf(dtype, batch_size):
    return lambda: get_model("hf")(DEFAULT_MODEL, dtype=dtype, device="cpu", batch_size=batch_size)


def main():
    """After the first round, only the fastest setting of `hf` goes on."""
    sides = {
        f"hf, {dtype}, {size}": hf(dtype, size) for dtype, size in (("float32", 1), ("bfloat16", 1), ("bfloat16", 8))
    }
    runs = {side: [evaluate(load())] for side, load in sides.items()}
    fastest = min(runs, key=lambda side: runs[side][0][0])
    runs["ggml-paged"] = [evaluate(PagedLM(DEFAULT_MODEL))]
    for _ in range(ROUNDS - 1):
        runs[fastest].append(evaluate(sides[fastest]()))
        runs["ggml-paged"].append(evaluate(PagedLM(DEFAULT_MODEL)))
    with local_server("-m", resolve_model(DEFAULT_MODEL), "--kv-paged") as server:
        client = get_model("local-completions")(
            base_url=f"{server.url}/v1/completions", model=DEFAULT_MODEL, batch_size=4
        )
        runs["local-completions"] = [evaluate(client)]
    reference = runs["hf, float32, 1"][0][2]
    for side, rounds in runs.items():
        seconds, (_, accuracy, logprobs) = [run[0] for run in rounds], rounds[0]
        spread = f"{statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"
        print(f"{side}: {spread}, accuracy {accuracy:.2f}, largest difference {np.abs(logprobs - reference).max():.3f}")


if __name__ == "__main__":
    main()
