"""Real models by their names alone, through llama.cpp's converter. `make test-data` installs torch for them."""

import base64
import io
import json

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw
from sentence_transformers import SentenceTransformer

from ggml_paged import Engine, ModelError, resolve_model
from ggml_paged._models.resolve import projector_of
from ggml_paged._server import local_server

GRANITE, MINILM = "ibm-granite/granite-3.1-1b-a400m-instruct", "sentence-transformers/all-MiniLM-L6-v2"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def test_granite_generates_in_the_type_that_was_asked_for():
    with Engine(f"{GRANITE}:Q4_K_M", 1024) as engine:
        assert "Paris" in engine.chat([{"role": "user", "content": "What is the capital of France?"}], 24).text
        assert engine.stats().op_runs > 0


def test_minilms_vectors_are_those_of_sentence_transformers():
    texts = [
        "A cat sat.",
        "",
        "Élan, naïveté & 3.14!",
        "東京は大きい",
        "def f(x):\n\treturn x",
        "Paged attention. " * 50,
    ]
    with Engine(MINILM) as engine:
        cosines = (engine.embed(texts) * SentenceTransformer(MINILM).encode(texts, normalize_embeddings=True)).sum(1)
    print(f"lowest cosine: {cosines.min():.6f}")
    assert cosines.min() >= 0.999


def test_smolvlm_answers_about_an_image_with_the_servers_tokens():
    picture = Image.new("RGB", (256, 64), "white")
    ImageDraw.Draw(picture).ellipse((100, 4, 156, 60), "red")
    picture.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What colour is the circle?"}]
    chat = [{"role": "user", "content": parts}]
    with Engine(SMOLVLM, 4096) as engine:
        reply, again = (engine.chat(chat, 16) for _ in range(2))
    model = resolve_model(SMOLVLM)
    with local_server("-m", model, "--mmproj", projector_of(model), "-c", 4096, "-np", 1) as stock:
        answer = stock.ask(
            "/v1/chat/completions", {"messages": chat, "max_tokens": 16, "temperature": 0, "logprobs": True}
        )
    assert reply.prompt_length == answer["usage"]["prompt_tokens"] < again.cached_tokens + 17
    assert reply.tokens == [token["id"] for token in answer["choices"][0]["logprobs"]["content"]]
    assert "red" in reply.text.lower()


def test_a_checkpoints_own_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    """For Qwen's first architecture, as for others, the converter asks transformers to run that code."""
    monkeypatch.setenv("GGML_PAGED_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    (folder := tmp_path / "model").mkdir()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 8, "seq_length": 8}
    config = {"architectures": ["QWenLMHeadModel"], "model_type": "qwen", "num_hidden_layers": 1, **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    torch.save({}, folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match=r"without running its own Python code.*GGML_PAGED_TRUST_REMOTE_CODE=1"):
        resolve_model(folder)
    assert not (tmp_path / "ran").exists()
    monkeypatch.setenv("GGML_PAGED_TRUST_REMOTE_CODE", "1")
    with pytest.raises(ModelError, match=r"llama.cpp's converter cannot convert"):
        resolve_model(folder)
    assert (tmp_path / "ran").exists()


def test_a_converted_tokenizer_splits_text_as_the_checkpoints_own_file_does():
    own = transformers.PreTrainedTokenizerFast(tokenizer_file=hf_hub_download(SMOLVLM, "tokenizer.json"))
    text = "In 2024,  12345 people's naïve\n\n\tcode: x=3.14"
    with Engine(SMOLVLM, 256) as engine:
        assert engine.tokenize(text) == own.encode(text, add_special_tokens=False)
