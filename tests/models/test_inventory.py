"""What comes with a model, what `ggml-paged models` lists and removes, and what a closed repository says."""

import json
from unittest.mock import Mock

import pytest
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from ggml_paged import ModelError, resolve_model
from ggml_paged._models.resolve import projector_of
from ggml_paged.cli import main, serve

REVISION = "a" * 40
FILES = [
    "cache/models-v2/a--b-F16.gguf",
    "cache/models-v2/mmproj-a--b-F16.gguf",
    "cache/models-v2/a--b-Q4_K_M.gguf",
    "cache/models-v1/a--b-F16.gguf",
    "cache/models-v2/a--b-c-F16.gguf",
    *(f"hub/models--{name}/snapshots/{REVISION}/model.safetensors" for name in ("a--b", "not--ours")),
    *(f"hub/models--a--GGUF/snapshots/{REVISION}/{name}.gguf" for name in ("m", "mmproj-BF16", "mmproj-F16")),
]


@pytest.fixture
def paths(tmp_path, cache, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    for path in (tmp_path / name for name in FILES):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"12345")
    return [tmp_path / name for name in FILES]


def test_models_are_listed_by_name_and_only_those_named_are_removed(paths, capsys):
    def listed():
        capsys.readouterr()
        assert main(["models", "--json"]) == 0
        return {model["name"]: model["size"] for model in json.loads(capsys.readouterr().out)}

    assert listed() == {"a/GGUF": 15, "a/b": 5, "a/b-c:F16": 5, "a/b:F16": 15, "a/b:Q4_K_M": 5}
    assert [
        main(["models", "remove", *names]) for names in (["a/b", "a/x"], ["a/GGUF"], ["not/ours", "--downloads"])
    ] == [2] * 3
    assert all(path.exists() for path in paths)
    assert main(["models", "remove", "a/b:f16"]) == 0
    assert list(listed()) == ["a/GGUF", "a/b", "a/b-c:F16", "a/b:Q4_K_M"]
    assert main(["models", "remove", "a/b", "a/GGUF", "--downloads"]) == 0
    assert [path for path in paths if path.exists()] == [paths[4], paths[6]]


def test_a_model_brings_its_projector_unless_the_user_chooses(paths):
    assert [projector_of(paths[index]) for index in (0, 2, 7)] == [paths[1], None, paths[9]]
    assert serve._with_projector(paths[0], ["-t", "1"]) == ["--mmproj", str(paths[1]), "-t", "1"]
    for flags in (["--no-mmproj"], ["-mm", "own.gguf"]):
        assert serve._with_projector(paths[0], flags) == flags


@pytest.mark.usefixtures("cache")
@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (GatedRepoError, "gated: accept its terms at https://huggingface.co/a/b, and then"),
        (RepositoryNotFoundError, "check its name"),
    ],
)
def test_a_closed_repository_says_how_to_log_in(monkeypatch, error, advice):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", Mock(side_effect=error("401", response=Mock(headers={}))))
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda _: ["config.json"])
    with pytest.raises(ModelError, match=f"{advice}.*`hf auth login`, or set HF_TOKEN"):
        resolve_model("a/b")
