"""No wrong token: the server and the engine under seeded traffic, against an oracle."""

import os
import random
from unittest import mock

import pytest

from differential.default_mode import run_default_mode
from differential.engine import run_engine
from differential.kinds import KINDS, Files
from differential.salts import run_salts
from differential.server import run_server
from serving import OPAQUE_MEMORY

SEED = os.environ.get("DIFFERENTIAL_SEED", "0")
SERVER_ANSWERS = int(os.environ.get("DIFFERENTIAL_ANSWERS", "4000"))  # This is for each kind in the long form.
LONG = pytest.mark.slow

# A run with another block size finds the earlier runs' files in the store.
pytestmark = pytest.mark.filterwarnings("ignore:.*is from another model")


def check(run, name, folder, answers, requests_a_run):
    with mock.patch.dict(os.environ, OPAQUE_MEMORY if KINDS[name].is_opaque else {}):
        tally = run(Files(KINDS[name], folder), random.Random(f"{name} {SEED}"), answers, requests_a_run)
    counts = tally.counts
    print(f"{name}: {len(tally.wrong)} wrong;", ", ".join(f"{count} {key}" for key, count in sorted(counts.items())))
    assert not tally.wrong, "\n".join(tally.wrong[:5])
    assert min(counts["op_runs"], counts["cached_tokens"]) > 0
    return counts


def check_crowd(run, name, *arguments):
    counts = check(run, name, *arguments)
    assert min(counts["preemptions"], counts["disconnects"]) > 0
    assert (0 < counts["accepted"] < counts["drafted"]) == bool(KINDS[name].drafts or KINDS[name].has_default_drafts)
    assert not KINDS[name].context or counts["shifts"] > 0


def quick_and_long(share=1):
    long = pytest.param(SERVER_ANSWERS // share, id="long", marks=LONG)
    return pytest.mark.parametrize("answers", [pytest.param(0, id="quick"), long])


@quick_and_long()
@pytest.mark.parametrize("name", KINDS)
def test_the_server_gives_each_request_the_bits_that_it_gets_alone(name, answers, tmp_path):
    check_crowd(run_server, name, tmp_path, answers, 200 if answers else 70)


@quick_and_long(4)
@pytest.mark.parametrize("name", [name for name, kind in KINDS.items() if kind.in_engine])
def test_the_engine_gives_each_request_the_bits_that_it_gets_alone(name, answers, tmp_path):
    check_crowd(run_engine, name, tmp_path, answers, 150 if answers else 50)


# Stock's shifts scale keys under YaRN, so it is no oracle for that kind.
@quick_and_long(4)
@pytest.mark.parametrize("name", ["plain", "window", "window-shift", "ngrams", "hybrid-shift", "opaque-ngrams"])
def test_shifted_and_restored_kv_gives_stocks_answers_in_the_default_mode(name, answers, tmp_path):
    counts = check(run_default_mode, name, tmp_path, answers, 200 if answers else 100)
    assert counts["restores"] > 0
    assert (counts["shifts"] > 0) == (name != "hybrid-shift")  # A recurrent state rules out n_cache_reuse.


@quick_and_long(8)
@pytest.mark.parametrize("name", ["plain", "delta-net", "ngrams", "hybrid-ngrams", "mtp", "window-shift"])
def test_no_field_of_an_answer_depends_on_another_salts_text(name, answers, tmp_path):
    assert check(run_salts, name, tmp_path, answers, 100 if answers else 30)["drafted"] > 0
