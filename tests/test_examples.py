"""The Python in the manual."""

import re

import pytest

from ggml_paged._models import DEFAULT_MODEL
from support import ROOT

SNIPPETS = {
    f"{page.name}-{i}": code
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for i, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), flags=re.DOTALL))
}


@pytest.mark.parametrize("name", SNIPPETS)
def test_the_manuals_python_runs(name, tiny_model, capsys):
    exec(SNIPPETS[name].replace(DEFAULT_MODEL, str(tiny_model())), {})
    assert capsys.readouterr().out
