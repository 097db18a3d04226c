"""Runs the example for Ray Data in the docs, on a Ray that listens on loopback alone."""

import os
import re

import pandas

from ggml_paged import Engine
from ggml_paged._models.resolve import DEFAULT_MODEL
from support import ROOT, python
from tiny_models import write_tiny_model

LOCAL_RAY = 'import ray; ray.init("local", num_cpus=5, include_dashboard=False, _node_ip_address="127.0.0.1")\n'
VARIABLES = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "OMP_WAIT_POLICY": "passive"}


def test_each_row_is_answered_by_an_engine_in_an_actor(tmp_path):
    model = write_tiny_model(tmp_path / "m.gguf", "llama", ascii_only=True)
    (example,) = re.findall(r"```python\n(import ray\n.*?)```", (ROOT / "docs/tables.md").read_text("utf-8"), re.DOTALL)
    reviews = pandas.DataFrame({"id": range(40), "review": [f"Review {i}" for i in range(40)]})
    reviews.to_parquet(tmp_path / "reviews.parquet")
    python(LOCAL_RAY + example.replace(DEFAULT_MODEL, os.fspath(model)), VARIABLES, cwd=tmp_path)
    labelled = pandas.read_parquet(tmp_path / "labelled").sort_values("id")
    with Engine(model) as engine:
        right = engine.map(reviews, "Is this review good or bad?\n{review}", choices=["good", "bad"])
    assert (list(labelled["id"]), list(labelled["answer"])) == (list(range(40)), list(right["answer"]))
