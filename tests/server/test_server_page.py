"""The page that shows the cache at work, in headless Chromium against a real server."""

import contextlib
import json
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect, sync_playwright

from ggml_paged._server import LOOPBACK, Client, free_ports, local_server, running, server_command
from serving import ASCII, cached, complete, endless, eventually, paged_server, prompts, served, wait_until

MARKUP = "<img src=x onerror=document.title=1><b id=injected>&amp;"
NUMBER = re.compile(r"^[1-9]")

# The page's own requests name no logit_bias, and the server refuses an answer that is not UTF-8.
ONLY_ASCII = [word for token in range(ASCII, 258) for word in ("--logit-bias", f"{token}-inf")]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        only_loopback = f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {LOOPBACK}"
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[only_loopback])


@contextlib.contextmanager
def opened(browser, server, path="/"):
    """The page must run without an exception, within its content security policy, and on its own server alone."""
    faults, urls = [], []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(server.url + path)
        yield page
        assert (page.title(), page.locator("img, #injected").count()) == ("ggml-paged", 0)
    assert faults == []
    assert [url for url in urls if not url.startswith(f"{server.url}/")] == []


def send(page):
    """Sends the box's prompt, and returns how many of its tokens came from the cache, and how many it has."""
    with page.expect_response("**/v1/chat/completions"):
        page.click("#send")
    expect(page.locator("#send")).to_be_enabled()
    line = page.text_content("#result").splitlines()[-1]
    return tuple(map(int, re.match(r"(\d+) of (\d+) prompt tokens", line).groups()))


def latest_request(page):
    return page.locator("#requests tr").first


def status_of(server, path):
    with server.open(path) as response:
        return response.status


def test_a_second_prompt_hits_and_markup_stays_text(browser, tiny_model):
    flags = ["-c", 2048, "--alias", MARKUP, "--grammar", f"root ::= {json.dumps(MARKUP[:30])}"]
    with paged_server(tiny_model(), *flags) as server, opened(browser, server) as page:
        expect(page.locator("#model")).to_have_text(MARKUP)
        page.fill("#prompt", MARKUP * 3)
        reused, tokens = send(page)
        assert (reused, page.text_content("#answer")) == (0, MARKUP[:30])
        expect(latest_request(page)).to_contain_text("0 (0%)")
        assert send(page) == (tokens - 1, tokens)
        expect(latest_request(page)).to_contain_text(f"{tokens - 1} (")
        expect(page.locator("#hit-rate")).to_have_text("50%")
        expect(page.locator("#cached")).to_have_text(f"{server.metrics()['blocks_cached']:.0f}")

        page.fill("#prompt", MARKUP * 2 + "another end" * 9)
        assert 2 * len(MARKUP) <= send(page)[0] < tokens - len(MARKUP)
        expect(latest_request(page)).to_contain_text("diverged")


def test_the_page_follows_a_server_under_load_and_shows_nobodys_text(browser, tiny_model):
    text, salt = "a confidential opening that every client sends first. " * 3, "the salt of a tenant"
    has_seen = threading.Event()

    def client(number):
        while not has_seen.is_set():
            complete(server, f"{text}{number}", 200, **({"cache_salt": salt} if number % 2 else {}))

    with (
        paged_server(tiny_model(), "-c", 4096, "-np", 4, "-t", 1) as server,
        opened(browser, server) as page,
        ThreadPoolExecutor(6) as pool,
    ):
        clients = [pool.submit(client, number) for number in range(6)]
        try:
            for name in ("used", "shared", "speed", "running", "waiting", "hit-rate"):
                expect(page.locator(f"#{name}")).to_have_text(NUMBER)
            expect(page.locator("#pool .shared").first).to_be_visible()
            expect(page.locator("#between-tokens")).to_contain_text("ms")
            expect(page.locator("#memory")).to_contain_text("Pool")
            expect(page.locator("#requests tr")).to_have_count(12)
            expect(page.locator("#requests")).to_contain_text("salted or private")
            seen = page.content() + server.text("/props")
        finally:
            has_seen.set()
        assert [done.result() for done in clients] == [None] * 6
        assert ("confidential" in seen, salt in seen) == (False, False)
        expect(page.locator("#used")).to_have_text("0")


def test_the_figures_need_the_api_key(browser, tiny_model):
    with local_server("-m", tiny_model(), "--kv-paged", "-c", 1024, "--api-key", "sesame", *ONLY_ASCII) as server:
        assert status_of(server, "/props") == 401
        with opened(browser, server, "/kv-paged") as page:
            expect(page.locator("#notice")).to_have_text("This server needs its API key.")
            page.fill("#key", "wrong")
            page.press("#key", "Enter")
            expect(page.locator("#notice")).to_have_text("Invalid API Key")
            expect(page.locator("#pool")).to_be_hidden()
            page.fill("#key", "sesame")
            page.press("#key", "Enter")
            expect(page.locator("#free")).to_have_text("64")
            assert send(page)[0] == 0


def test_the_box_hits_under_a_prefix_where_salts_are_required(browser, tiny_model):
    server = Client(*free_ports(1))
    flags = ["-m", tiny_model(), "--kv-paged", "-c", 1024, "--api-prefix", "/llm", "--kv-require-salt", *ONLY_ASCII]
    with running(server_command([*flags, "--host", LOOPBACK, "--port", server.port])) as process:
        assert server.wait_for(process, "/llm/health")
        assert "kv_paged" not in server.ask("/llm/props")
        with opened(browser, server, "/llm/") as page:
            expect(page.locator("#notice")).to_contain_text("--metrics")
            assert [send(page)[0] > 0 for _ in range(2)] == [False, True]


def test_a_folder_of_models_is_served_and_looking_loads_none(browser, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "no downloads"))
    names = ["<b id=injected>a&b=c", "plain"]
    for name, architecture in zip(names, ("llama", "lfm2"), strict=True):
        shutil.copy(tiny_model(architecture), tmp_path / f"{name}.gguf")
    flags = ["--models-dir", tmp_path, "--grammar", "root ::= [a-z]+"]
    with served(tmp_path / "log", *flags) as (server, _), opened(browser, server) as page:
        expect(page.locator("#models option")).to_have_text(names)
        for name in names:
            page.select_option("#models", name)
            expect(page.locator("#notice")).to_contain_text("unloaded")
            assert [send(page)[0] > 0 for _ in range(2)] == [False, True]
            expect(page.locator("#requests tr")).to_have_count(2)
        expect(page.locator("#memory")).to_contain_text("Snapshots")
        assert re.search(r"op_runs_total [1-9]", server.text("/metrics?model=plain"))


def test_the_page_shows_one_replica_at_a_time(browser, tiny_model, tmp_path):
    flags = ["-m", tiny_model(), "--replicas", 2, "-c", 1024, "-np", 2]
    with served(tmp_path / "log", *flags) as (server, _), opened(browser, server) as page:
        complete(server, prompts(40)[0], id_slot=1)
        expect(page.locator("#replicas option")).to_have_text(["Replica 1 of 2", "Replica 2 of 2"])
        expect(page.locator("#requests tr")).to_have_count(0)
        page.select_option("#replicas", "2")
        expect(page.locator("#requests tr")).to_have_count(1)


@pytest.mark.parametrize("secret", [{"cache_salt": "mine"}, {"cache_prompt": False}], ids=["salted", "private"])
def test_a_secret_request_is_listed_without_figures(tiny_model, secret):
    (prompt,) = prompts(40)
    with paged_server(tiny_model(), "-c", 256) as server:
        for options in ({}, {}, secret):
            cached(server, prompt, **options)
        hidden, hit, _ = server.ask("/props")["kv_paged"]["requests"]
    assert list(hidden) == ["task"]
    assert (hit["prompt_tokens"], hit["reused_tokens"], hit["new_tokens"]) == (40, 39, 2)


def test_no_slots_lists_no_request(tiny_model):
    with paged_server(tiny_model(), "-c", 256, "--no-slots") as server:
        cached(server, prompts(40)[0])
        assert eventually(lambda: server.ask("/props")["kv_paged"]["prefilled_tokens"]) == 40
        assert server.ask("/props")["kv_paged"]["requests"] == []


def test_blocks_that_two_running_requests_hold_count_as_shared(tiny_model):
    common, *ends = prompts(64, 5, 5)
    with paged_server(tiny_model(), "-c", 65536, "-np", 2, "--context-shift", "--keep", 64) as server:
        with endless(server, common + ends[0]):
            assert server.metrics()["blocks_shared"] == 0
            with endless(server, common + ends[1]):
                assert server.metrics()["blocks_shared"] == 4
        wait_until(server, blocks_shared=0, blocks_used=0)


@pytest.mark.parametrize("flags", [[], ["--kv-paged", "--no-ui"]], ids=["stock", "no-ui"])
def test_there_is_no_page_without_the_flag_or_under_no_ui(tiny_model, flags):
    with local_server("-m", tiny_model(), "-c", 256, *flags) as server:
        assert [status_of(server, path) for path in ("/", "/kv-paged", "/kv-paged.js")] == [404] * 3


def test_another_page_keeps_the_root(tiny_model, tmp_path):
    (tmp_path / "index.html").write_text("the chat page")
    with local_server("-m", tiny_model(), "-c", 256, "--kv-paged", "--path", tmp_path) as server:
        assert (server.text("/"), "<title>ggml-paged" in server.text("/kv-paged")) == ("the chat page", True)
