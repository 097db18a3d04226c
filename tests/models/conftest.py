import fnmatch
import shutil
from types import SimpleNamespace

import pytest


@pytest.fixture(autouse=True)
def _without_the_extra_convert(monkeypatch):
    """tests/data runs llama.cpp's converter."""
    monkeypatch.setattr("ggml_paged._models.llama_converter.is_installed", lambda: False)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GGML_PAGED_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "llama"))
    return tmp_path / "cache"


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """Stands in for the hub. Every name has the files in `folder`, and with no such folder there is no network."""
    hub = SimpleNamespace(folder=tmp_path / "repository", downloads=set())

    def list_repo_files(_):
        if not hub.folder.is_dir():
            raise ConnectionError("no network")
        return [path.relative_to(hub.folder).as_posix() for path in hub.folder.rglob("*") if path.is_file()]

    def snapshot_download(name, allow_patterns):
        for file in list_repo_files(name):
            if any(fnmatch.fnmatch(file, pattern) for pattern in allow_patterns):
                (tmp_path / "snapshot" / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(hub.folder / file, tmp_path / "snapshot" / file)
                hub.downloads.add(file)
        return tmp_path / "snapshot"

    monkeypatch.setattr("huggingface_hub.list_repo_files", list_repo_files)
    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file: snapshot_download(name, [file]) / file)
    return hub
