"""No wrong token: the server and the engine under seeded traffic, against an oracle."""

import os
import random

import pytest

from differential.engine import run_engine
from differential.kinds import KINDS, Files
from differential.server import run_server

SEED = os.environ.get("DIFFERENTIAL_SEED", "0")
SERVER_ANSWERS = int(os.environ.get("DIFFERENTIAL_ANSWERS", "4000"))  # This is for each kind in the long form.
LONG = pytest.mark.slow

# A run with another block size finds the earlier runs' files in the store.
pytestmark = pytest.mark.filterwarnings("ignore:.*is from another model")


def check(run, name, folder, answers, requests_a_run):
    kind = KINDS[name]
    tally = run(Files(kind, folder), random.Random(f"{name} {SEED}"), answers, requests_a_run)
    counts = tally.counts
    print(f"{name}: {len(tally.wrong)} wrong;", ", ".join(f"{count} {key}" for key, count in sorted(counts.items())))
    assert not tally.wrong, "\n".join(tally.wrong[:5])
    assert min(counts["op_runs"], counts["preemptions"], counts["disconnects"]) > 0
    assert not kind.drafts or 0 < counts["accepted"] < counts["drafted"]
    return counts


@pytest.mark.parametrize("answers", [pytest.param(0, id="quick"), pytest.param(SERVER_ANSWERS, id="long", marks=LONG)])
@pytest.mark.parametrize("name", KINDS)
def test_the_server_gives_each_request_the_bits_that_it_gets_alone(name, answers, tmp_path):
    counts = check(run_server, name, tmp_path, answers, 200 if answers else 70)
    assert counts["cached_tokens"] > 0


@pytest.mark.parametrize(
    "answers", [pytest.param(0, id="quick"), pytest.param(SERVER_ANSWERS // 4, id="long", marks=LONG)]
)
@pytest.mark.parametrize("name", [name for name, kind in KINDS.items() if kind.in_engine])
def test_the_engine_gives_each_request_the_bits_that_it_gets_alone(name, answers, tmp_path):
    counts = check(run_engine, name, tmp_path, answers, 150 if answers else 50)
    assert counts["cached_tokens"] > 0
