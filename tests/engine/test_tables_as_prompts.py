"""A table or a mapping is never taken for a list of prompts, which would complete its names."""

import asyncio

import datasets
import pandas as pd
import pyarrow as pa
import pytest

from ggml_paged import Engine, InvalidArgumentError

COLUMNS = {"prompt": ["One", "Two"], "temperature": [39.2, 36.6]}
CALLS = {
    "generate": lambda engine, prompts: engine.generate(prompts),
    "generate_each": lambda engine, prompts: list(engine.generate_each(prompts)),
    "agenerate": lambda engine, prompts: asyncio.run(engine.agenerate(prompts)),
}


@pytest.fixture(scope="module")
def engine(tiny_model):
    with Engine(tiny_model(), 256, exact=True, threads=1) as opened:
        yield opened


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("make", [pd.DataFrame, pa.table, pa.record_batch, datasets.Dataset.from_dict, dict])
def test_a_table_is_refused_with_the_way_out(engine, call, make):
    with pytest.raises(InvalidArgumentError, match="pass one column as a list"):
        CALLS[call](engine, make(COLUMNS))


@pytest.mark.parametrize("call", CALLS)
def test_a_mapping_of_texts_is_refused_with_the_way_out(engine, call):
    with pytest.raises(InvalidArgumentError, match=r"its keys are \['first'\].*mapping.values\(\)"):
        CALLS[call](engine, {"first": "One"})


@pytest.mark.parametrize("pairs", [pd.DataFrame({("a", "b"): [1]}), {("a", "b"): 1}], ids=["table", "mapping"])
def test_score_refuses_a_table_and_a_mapping(engine, pairs):
    with pytest.raises(InvalidArgumentError, match="pass zip"):
        engine.score(pairs)


def test_a_column_is_a_list_of_prompts(engine):
    texts = COLUMNS["prompt"]
    right = engine.generate(texts)
    assert engine.generate(pd.Series(texts, index=["columns", "column_names"])) == right
    assert engine.generate(datasets.Dataset.from_dict({"prompt": texts})) == right
    assert engine.generate({"prompt": texts[0]}) == right[:1]
