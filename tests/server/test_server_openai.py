"""The official client, on a server whose pool is too small for its requests."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from serving import paged_server

pytestmark = pytest.mark.real_model

SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
SCHEMA["additionalProperties"] = False


@pytest.fixture(scope="module")
def server(smollm_q8):
    with paged_server(smollm_q8, "-c", 256, "-np", 8) as started:
        yield started


@pytest.fixture
def chat(server):
    def ask(text, **options):
        return client.chat.completions.create(model="any", messages=[{"role": "user", "content": text}], **options)

    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, http_client=direct) as client:
        yield ask


def test_streams_several_answers_schemas_and_stop_strings_while_requests_are_preempted(server, chat):
    def counting(start):
        """A grammar with one sentence, so that a token lost or repeated shows."""
        text = " ".join(str(number) for number in range(start, start + 30))
        return text, {"grammar": f'root ::= "{text}"'}

    def streamed(start):
        text, grammar = counting(start)
        pieces, counts = ["", ""], {"stream_options": {"include_usage": True}}
        for chunk in chat(f"Count from {start}.", n=2, stream=True, extra_body=grammar, **counts):
            for choice in chunk.choices:
                pieces[choice.index] += choice.delta.content or ""
        assert pieces == [text, text]

    def stopped():
        text, grammar = counting(10)
        choices = chat("Count.", n=2, stop=[" 35"], extra_body=grammar).choices
        assert [(c.message.content, c.finish_reason) for c in choices] == [(text.partition(" 35")[0], "stop")] * 2

    def structured(streams):
        form = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
        answer = chat("Name a city, in JSON.", response_format=form, temperature=0, stream=streams)
        text = (
            "".join(c.choices[0].delta.content or "" for c in answer) if streams else answer.choices[0].message.content
        )
        assert json.loads(text)["city"] in ("Paris", "Rome")

    with ThreadPoolExecutor(5) as pool:
        jobs = [pool.submit(streamed, 20), pool.submit(streamed, 50), pool.submit(stopped)]
        jobs += [pool.submit(structured, streams) for streams in (False, True)]
        for job in jobs:
            job.result()
    assert server.metrics()["preemptions_total"] > 0


def test_usage_counts_the_cached_tokens(chat):
    first, again, salted = (
        chat("What is a page table?", max_tokens=1, extra_body={"cache_salt": salt}).usage for salt in "aab"
    )
    counts = [usage.prompt_tokens_details.cached_tokens for usage in (first, again, salted)]
    assert counts == [0, again.prompt_tokens - 1, 0]
