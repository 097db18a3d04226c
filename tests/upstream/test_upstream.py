"""llama.cpp's own server tests, in stock and under the flag. `make test-upstream` runs this; CI does not."""

import ast
import json
import shutil
import sys
from pathlib import Path

from ggml_paged._paths import native_path
from support import ROOT, run, stock_tree

# The other areas need a model that cannot be made, or the network, or never reach the cache.
AREAS = """basic chat_completion compat_anthropic compat_gcp compat_oai_responses completion ctx_shift embedding
ignore_eos kv_keep_only_active lora metrics sleep slot_save speculative stream template tokenize""".split()  # noqa: SIM905

# docs/serving.md explains each difference.
DIFFERENCES = {
    # A slot may use the whole pool.
    "test_server_props",
    "test_server_slots",
    "test_context_size_exceeded",
    "test_context_size_exceeded_stream",
    "test_ctx_shift_enabled",
    "test_ctx_shift_disabled_long_prompt",
    # More is reused.
    "test_lora_global_change_clears_slot_cache",
    # Idle slots stay in the pool.
    "test_clear_and_restore",
}


class RecordAssertions(ast.NodeTransformer):
    def visit_Assert(self, node):
        call = ast.Call(ast.Name("record_assertion"), [ast.Constant(node.lineno), node.test], [])
        return ast.Expr(call)


def failed_lines(folder, env):
    """Returns, for each test, the lines of its failed assertions and the exception that ended it."""
    tests = folder / "tools" / "server" / "tests"
    shutil.copytree(stock_tree() / "tools" / "server" / "tests", tests)
    (folder / "models").symlink_to(stock_tree() / "models")  # The chat templates are there.
    shutil.copy(Path(__file__).with_name("stand_ins.py"), tests / "conftest.py")
    files = [tests / "unit" / f"test_{area}.py" for area in AREAS]
    for file in files:
        file.write_text(ast.unparse(RecordAssertions().visit(ast.parse(file.read_text()))))
    env |= {"LLAMA_SERVER_BIN_PATH": str(native_path("bin") / "llama-server"), "PYTHONPATH": str(ROOT / "tests")}
    done = run(
        sys.executable, "-m", "pytest", "-s", "-m", "not slow and not heavy", *files, env=env, cwd=tests, check=False
    )
    (folder / "log").write_text(done.stdout)
    assert ("paged attention in 3 of 3 layers" in done.stdout) == ("LLAMA_KV_PAGED" in env)
    return json.loads((tests / "failed.json").read_text())


def test_under_the_flag_only_the_known_assertions_differ_from_stock(tmp_path):
    stock, paged = failed_lines(tmp_path / "stock", {}), failed_lines(tmp_path / "paged", {"LLAMA_KV_PAGED": "1"})
    worse = {test: set(lines) - set(stock[test]) for test, lines in paged.items() if set(lines) - set(stock[test])}
    for side, failed in (("stock", stock), ("paged", paged)):
        print(f"{side}: {len(failed)} tests have run, {sum(not lines for lines in failed.values())} with no failure")
    for test in stock:
        if stock[test] != paged[test]:
            print(f"{test}: stock fails at {stock[test]}, paged at {paged[test]}")
    assert len(stock) > 200
    assert {test.partition("::")[2].partition("[")[0] for test in worse} == DIFFERENCES
