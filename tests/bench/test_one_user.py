"""The rows of `bench serve` for one user."""

import json
import shlex

import pytest

import tiny_models
from ggml_paged._bench import one_user
from ggml_paged._bench.one_user_chats import KINDS, chats
from ggml_paged._server import server_command
from ggml_paged.cli import main


@pytest.mark.parametrize("kind", KINDS)
def test_a_rows_chats_differ_and_follow_their_seed(kind):
    first, second = (chats(kind, seed, one_user.CHATS) for seed in range(2))
    assert len(set(map(json.dumps, first))) == one_user.CHATS
    assert chats(kind, 0, one_user.CHATS) == first != second


def test_a_row_is_compared_with_no_drafts_with_stocks_best_setting_and_with_a_rival(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tiny_models, "CONTEXT", 4096)
    monkeypatch.setattr(one_user, "CHATS", 2)
    model = tiny_models.write_tiny_model(tmp_path / "model.gguf", "llama", ascii_only=True, letters="ab")
    flags = ["-m", str(model), "-t", "1", "--rival", shlex.join(server_command(["-fa", "off"])), "--json"]
    assert main(["bench", "serve", "--rows", "one-user-chat", *flags]) == 0
    paged, no_drafts, *stock, rival = json.loads(capsys.readouterr().out)
    best = max(stock, key=lambda side: side["tokens_per_second"])
    assert [side["drafted"] > 0 for side in (paged, no_drafts, stock[0], stock[2])] == [True, False, False, True]
    assert paged["best_stock"] == best["side"]
    assert paged["ratio"] == pytest.approx(paged["tokens_per_second"] / best["tokens_per_second"])
    assert paged["to_no_drafts"]["ratio"] == pytest.approx(paged["tokens_per_second"] / no_drafts["tokens_per_second"])
    assert paged["rival"]["ratio"] == pytest.approx(paged["tokens_per_second"] / rival["tokens_per_second"])
