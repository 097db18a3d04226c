"""Finding GGUF files by a repository's name, in the caches and on a made-up hub."""

import huggingface_hub
import pytest

import ggml_paged
from ggml_paged import resolve_model

PARTS = [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
FILES = ["README.md", "m-BF16.gguf", "m-F16.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf", "mmproj-F16.gguf", *PARTS]


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return path


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Gives the list of the files that have been downloaded. Only the repositories of `someone` can be reached."""
    downloads = []

    def list_repo_files(repository):
        if not repository.startswith("someone/"):
            raise ConnectionError("no network")
        return FILES

    def download(repository, file):
        if file not in list_repo_files(repository):
            raise ConnectionError("404")
        downloads.append(file)
        return touch(tmp_path / "hub" / f"models--{repository.replace('/', '--')}" / "snapshots" / "abc" / file)

    monkeypatch.setenv("GGML_PAGED_CACHE", str(tmp_path / "ours"))
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "llama"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_repo_files)
    return downloads


@pytest.mark.parametrize(
    ("suffix", "files"),
    [("", ["m-Q4_K_M.gguf"]), (":f16", ["m-F16.gguf"]), (":UD-Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]), (":Q8_0", PARTS)],
)
@pytest.mark.parametrize("repository", ["someone/m-GGUF", "someone/m"])
def test_a_type_chooses_its_files_which_are_downloaded_once(hub, repository, suffix, files):
    first, again = (resolve_model(repository + suffix) for _ in range(2))
    assert (first, first.as_posix().endswith(files[0]), hub) == (again, True, files)


def test_any_part_of_a_split_model_stands_for_all(hub):
    first = resolve_model(f"someone/m-GGUF/{PARTS[1]}")
    assert (hub, first.as_posix().endswith(PARTS[0])) == (PARTS, True)
    assert resolve_model(first.parents[1] / PARTS[1]) == first


def test_a_split_model_that_is_partly_cached_is_completed(hub):
    (resolve_model("someone/m-GGUF:Q8_0").parents[1] / PARTS[1]).unlink()
    assert (resolve_model("someone/m-GGUF:Q8_0").parents[1] / PARTS[1]).is_file()


@pytest.mark.parametrize("place", ["llama/other_m_m-Q5_K_M.gguf", "llama/models--other--m/snapshots/1/m-Q5_K_M.gguf"])
def test_llama_cpps_cache_serves_without_a_network(tmp_path, place):
    path = touch(tmp_path / place)
    assert [resolve_model(name) for name in ("other/m:Q5_K_M", "other/m/m-Q5_K_M.gguf")] == [path, path]


def test_a_converted_model_keeps_its_name_beside_a_cached_file(tmp_path):
    touch(tmp_path / "llama/other_m_m-Q4_K_M.gguf")
    converted = touch(tmp_path / "ours/models-v1/other--m-Q4_K_M.gguf")
    assert resolve_model("other/m:Q4_K_M") == converted


def test_a_missing_type_lists_those_that_there_are():
    with pytest.raises(ggml_paged.ModelError, match=r"no model in Q2_K, only m-BF16.gguf, m-F16"):
        resolve_model("someone/m-GGUF:Q2_K")
