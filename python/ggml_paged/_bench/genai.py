"""Runs OpenVINO GenAI's continuous batching on the same GGUF file, in this process, if it is installed."""

import importlib.util
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .load import Answer, Request

BLOCK_TOKENS = 32  # This is OpenVINO's block size on the CPU.


def is_installed() -> bool:
    return importlib.util.find_spec("openvino_genai") is not None


def send(
    model: Path,
    requests: Sequence[Request],
    pool: int,
    slots: int,
    clients: int | None,
    threads: int | None,
    gaps: Sequence[float] = (),
) -> list[Answer]:
    """Answers the requests with as many tokens of KV as the servers have, in OpenVINO's default precision.

    With `gaps` the requests arrive as in `load.send_at`.
    """
    import openvino
    import openvino_genai

    settings = openvino_genai.SchedulerConfig()
    settings.num_kv_blocks = pool // BLOCK_TOKENS
    settings.max_num_seqs = slots
    settings.enable_prefix_caching = True
    properties = {"INFERENCE_NUM_THREADS": threads} if threads else {}
    pipeline = openvino_genai.ContinuousBatchingPipeline(str(model), settings, "CPU", properties)

    answers: list[Answer] = []
    handles: dict[int, Any] = {}
    arrival = time.perf_counter()
    while len(answers) < len(requests) or handles:
        while len(answers) < len(requests) and len(handles) < (clients or len(requests)):
            now = time.perf_counter()
            due = arrival + gaps[len(answers)] if gaps else now
            if handles and due > now:
                break
            arrival = min(due, now)
            request = requests[len(answers)]
            greedy = openvino_genai.GenerationConfig(max_new_tokens=request.new, ignore_eos=True)
            prompt = openvino.Tensor(np.array([request.prompt], np.int64))
            handles[len(answers)] = pipeline.add_request(len(answers), prompt, greedy)
            answers.append(Answer(arrival))
        pipeline.step()
        for index, handle in list(handles.items()):
            while handle.can_read():
                for output in handle.read().values():
                    answers[index].tokens += output.generated_ids
                    answers[index].times += [time.perf_counter()] * len(output.generated_ids)
            if handle.get_status() != openvino_genai.GenerationStatus.RUNNING:
                answers[index].is_complete = len(answers[index].tokens) == requests[index].new
                del handles[index]
    return answers
