"""Asking llama-server about the tiny models, and judging its answers."""

import contextlib
import random
import sys
import time

from ggml_paged import Engine
from ggml_paged._server import Client, free_ports, local_server, running
from support import BUILD

ASCII = 128
NO_DRAFTS = ("--spec-type", "none")
FIXED_DRAFTS = ("--spec-draft-n-min", 1)

# With these variables, a server keeps whole sequences of any model. See server/opaque_memory.cpp.
OPAQUE_MEMORY = {"LD_PRELOAD": str(BUILD / "bin" / "libopaque-memory.so")}


@contextlib.contextmanager
def paged_server(model, *flags, default_drafts=False):
    """By default the drafts' lengths follow the clock, and would make a test's steps, preemptions and rounding vary."""
    names_drafter = any(str(flag).startswith(("--spec", "-md")) for flag in flags)
    drafts = () if default_drafts else FIXED_DRAFTS if names_drafter else NO_DRAFTS
    with local_server("-m", model, "--kv-paged", *flags, *drafts) as server:
        server.timeout_seconds = 600
        yield server
        assert server.metrics()["op_runs_total"] > 0


@contextlib.contextmanager
def served(log, *flags):
    client = Client(*free_ports(1))
    command = [sys.executable, "-m", "ggml_paged", "serve", *map(str, flags), "--port", str(client.port)]
    with log.open("wb") as file, running(command, file) as process:
        assert client.wait_for(process, "/v1/models"), log.read_text()
        yield client, process


def prompts(*lengths, seed=0):
    chance = random.Random(seed)
    return [chance.choices(range(ASCII), k=length) for length in lengths]


def body(prompt, tokens, **options):
    """Only ASCII may be chosen, because the server refuses an answer that is not UTF-8."""
    banned = [[token, False] for token in range(ASCII, 258)]
    greedy = {"temperature": 0, "ignore_eos": True, "return_tokens": True, "logit_bias": banned}
    return {"prompt": prompt, "n_predict": tokens, **greedy, **options}


def complete(server, prompt, tokens=12, **options):
    """The prompts of a list arrive together, and the result is then a list too."""
    return server.ask("/completion", body(prompt, tokens, **options))


def cached(server, prompt, **options):
    return complete(server, prompt, 2, **options)["timings"]["cache_n"]


@contextlib.contextmanager
def endless(server, prompt, **options):
    """Starts an answer that goes on until the `with` block is left. The server must have context shift on."""
    with contextlib.closing(server.stream("/completion", body(prompt, -1, **options))) as events:
        next(events)
        yield events


def eventually(condition, describe=lambda: "the condition"):
    """Returns the condition's first true value. It gives up after a minute."""
    for _ in range(6000):
        if found := condition():
            return found
        time.sleep(0.01)
    raise AssertionError(f"{describe()} never held")


def wait_until(server, **wanted):
    def metrics_if_wanted():
        metrics = server.metrics()
        return all(metrics[name] == value for name, value in wanted.items()) and metrics

    return eventually(metrics_if_wanted, lambda: f"in {server.metrics()}, {wanted}")


def largest_regret(model, asked, answers, **options):
    """Returns the largest gap between stock's best logit and the chosen token's. Stock computes each prompt alone."""
    regrets = []
    with Engine(model, 2048, 1, paged=False) as stock:
        for prompt, answer in zip(asked, answers, strict=True):

            def on_logits(_, position, logits, prompt=prompt, tokens=answer["tokens"]):
                if (generated := position + 1 - len(prompt)) >= 0:
                    regrets.append(logits[:ASCII].max() - logits[tokens[generated]])

            forced = [answer["tokens"]]
            stock.generate(
                [prompt], len(forced[0]), ignore_eos=True, forced_tokens=forced, on_logits=on_logits, **options
            )
    assert len(regrets) == sum(answer["tokens_predicted"] for answer in answers)
    return max(regrets)


def assert_stocks(model, asked, answers, tokens, **options):
    assert [len(answer["tokens"]) for answer in answers] == [tokens] * len(asked)
    assert largest_regret(model, asked, answers, **options) < 0.05
