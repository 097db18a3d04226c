"""Finding GGUF files by a repository's name, in the caches and on a made-up hub."""

import gguf
import huggingface_hub
import numpy as np
import pytest

import ggml_paged
from ggml_paged import resolve_model
from ggml_paged._models.resolve import projector_of

PARTS = [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
FILES = ["README.md", "m-BF16.gguf", "m-F16.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf", "mmproj-F16.gguf", *PARTS]


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return path


def write_gguf(path, architecture="llama", tensor="blk.0.attn_norm.weight", keys=None):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_token_list(["a", "b"])
    for key, value in (keys or {}).items():
        writer.add_string(key, value)
    if tensor:
        writer.add_tensor(tensor, np.ones(4, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture
def files():
    """Gives the files of each repository, with the arguments of `write_gguf`. A test may change them."""
    return {name: {} for name in FILES} | {PARTS[0]: {"tensor": None}}


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch, files):
    """Gives the list of the files that have been downloaded. Only the repositories of `someone` can be reached."""
    downloads = []

    def list_repo_files(repository):
        if not repository.startswith("someone/"):
            raise ConnectionError("no network")
        return list(files)

    def download(repository, file):
        if file not in list_repo_files(repository):
            raise ConnectionError("404")
        downloads.append(file)
        path = touch(tmp_path / "hub" / f"models--{repository.replace('/', '--')}" / "snapshots" / "abc" / file)
        return write_gguf(path, **files[file])

    monkeypatch.setenv("GGML_PAGED_CACHE", str(tmp_path / "ours"))
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "llama"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_repo_files)
    return downloads


@pytest.mark.parametrize(
    ("suffix", "chosen"),
    [("", ["m-Q4_K_M.gguf"]), (":f16", ["m-F16.gguf"]), (":UD-Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]), (":Q8_0", PARTS)],
)
@pytest.mark.parametrize("repository", ["someone/m-GGUF", "someone/m"])
def test_a_type_chooses_its_files_which_are_downloaded_once(hub, repository, suffix, chosen):
    first, again = (resolve_model(repository + suffix) for _ in range(2))
    assert (first, first.as_posix().endswith(chosen[0]), hub) == (again, True, [*chosen, "mmproj-F16.gguf"])
    assert projector_of(first).name == "mmproj-F16.gguf"


def test_any_part_of_a_split_model_stands_for_all(hub):
    first = resolve_model(f"someone/m-GGUF/{PARTS[1]}")
    assert (hub, first.as_posix().endswith(PARTS[0])) == (PARTS, True)
    assert resolve_model(first.parents[1] / PARTS[1]) == first


def test_a_split_model_that_is_partly_cached_is_completed(hub):
    (resolve_model("someone/m-GGUF:Q8_0").parents[1] / PARTS[1]).unlink()
    assert (resolve_model("someone/m-GGUF:Q8_0").parents[1] / PARTS[1]).is_file()


@pytest.mark.parametrize("cache", ["hub", "llama"])
def test_either_cache_serves_without_a_network(tmp_path, cache):
    path = touch(tmp_path / cache / "models--other--m/snapshots/1/m-Q5_K_M.gguf")
    (tmp_path / cache / "a stray file").touch()
    assert [resolve_model(name) for name in ("other/m:Q5_K_M", "other/m/m-Q5_K_M.gguf")] == [path, path]


def test_a_converted_model_is_found_without_a_search_of_the_caches(tmp_path, monkeypatch):
    touch(tmp_path / "llama/models--other--m/snapshots/1/m-Q4_K_M.gguf")
    monkeypatch.setattr(huggingface_hub, "scan_cache_dir", lambda _: pytest.fail("a cache was searched"))
    converted = touch(tmp_path / "ours/models-v2/other--m-Q4_K_M.gguf")
    assert resolve_model("other/m:Q4_K_M") == converted


def test_a_missing_type_lists_those_that_there_are():
    with pytest.raises(ggml_paged.ModelError, match=r"no model in Q2_K, only m-BF16.gguf, m-F16"):
        resolve_model("someone/m-GGUF:Q2_K")


@pytest.mark.parametrize(
    "sidecar",
    [
        "dspark-m-Q8_0.gguf",
        "MTP-m-Q8_0.gguf",
        "MTP/m-Q8_0.gguf",
        "a-mtp-Q8_0.gguf",
        "a.Eagle3.Q8_0.gguf",
        "a_dflash-Q8_0.gguf",
        "draft-m-Q8_0.gguf",
        "drafts/m-Q8_0.gguf",
        "a-mmproj-Q8_0.gguf",
        "a-LoRA-Q8_0.gguf",
        "imatrix-Q8_0.gguf",
    ],
)
def test_a_file_with_a_sidecars_name_is_not_the_model(hub, files, sidecar):
    files.clear()
    files |= {sidecar: {}, "z-Q5_K_M.gguf": {}}
    with pytest.raises(ggml_paged.ModelError, match=r"no model in Q8_0.*someone/m-GGUF/FILE\.gguf"):
        resolve_model("someone/m-GGUF:Q8_0")
    projectors = [sidecar] if "mmproj" in sidecar else []
    assert (resolve_model("someone/m-GGUF").name, hub) == ("z-Q5_K_M.gguf", ["z-Q5_K_M.gguf", *projectors])
    assert resolve_model(f"someone/m-GGUF/{sidecar}").as_posix().endswith(sidecar)
    assert resolve_model("someone/m-GGUF").name == "z-Q5_K_M.gguf"


@pytest.mark.parametrize(
    "content",
    [
        {"architecture": "qwen35", "tensor": "blk.24.nextn.eh_proj.weight"},
        {"architecture": "eagle3"},
        {"architecture": "dflash"},
        {"architecture": "gemma4-assistant"},
        {"architecture": "clip", "tensor": "v.blk.0.ln1.weight"},
        {"architecture": "new", "keys": {"new.target_layers": "1"}},
        {"keys": {"general.type": "adapter"}},
        {"keys": {"general.type": "imatrix"}},
        {"tensor": None},
    ],
    ids=str,
)
def test_a_sidecar_with_a_models_name_is_known_by_its_content(files, content):
    files.clear()
    files |= {"a-Q4_K_M.gguf": content, "z-Q5_K_M.gguf": {}}
    # The second attempt finds the file in the cache.
    for _ in range(2):
        with pytest.raises(ggml_paged.ModelError, match="no model in Q4_K_M"):
            resolve_model("someone/m-GGUF:Q4_K_M")
    assert resolve_model("someone/m-GGUF").name == "z-Q5_K_M.gguf"


def test_a_draft_that_is_alone_in_the_cache_is_not_the_model(files):
    files["m-draft-Q4_K_M.gguf"] = {}
    resolve_model("someone/m-GGUF/m-draft-Q4_K_M.gguf")
    assert resolve_model("someone/m-GGUF").name == "m-Q4_K_M.gguf"


@pytest.mark.parametrize(
    ("repository", "model"),
    [("m-MTP-GGUF", "m-MTP-Q8_0.gguf"), ("m-DRAFT-GGUF", "m-DRAFT-Q8_0.gguf"), ("m-GGUF", "m-lora-merged-Q8_0.gguf")],
)
def test_a_whole_model_may_have_a_sidecars_word_in_its_name(files, repository, model):
    files.clear()
    files |= {model: {}, "mtp-m-Q4_K_M.gguf": {}}
    assert resolve_model(f"someone/{repository}").name == model
