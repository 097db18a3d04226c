"""The examples, and the Python in the manual."""

import re

import pytest

from ggml_paged import Engine
from ggml_paged._models import DEFAULT_MODEL
from support import ROOT, cli, run

SNIPPETS = {
    f"{page.name}-{i}": code
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for i, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), flags=re.DOTALL))
}


def test_the_c_example_builds_against_the_installed_package_and_agrees_with_python(tiny_model, tmp_path):
    package = cli("path", "cmake").stdout.strip()
    run("cmake", "-S", ROOT / "examples", "-B", tmp_path, f"-Dggml-paged_DIR={package}")
    run("cmake", "--build", tmp_path)
    with Engine(tiny_model()) as engine:
        (expected,) = engine.generate(["hello"])
    printed = run(tmp_path / "generate", tiny_model(), "hello").stdout
    assert printed.split() == f"0: {expected.text}".split()


@pytest.mark.parametrize("name", SNIPPETS)
def test_the_manuals_python_runs(name, tiny_model, capsys):
    exec(SNIPPETS[name].replace(DEFAULT_MODEL, str(tiny_model())), {})
    assert capsys.readouterr().out
