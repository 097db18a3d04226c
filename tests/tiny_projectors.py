"""Writes vision projectors with random weights for the tiny models, and images for them."""

import base64

import gguf
import numpy as np

from tiny_models import WIDTH, _random_tensor, _write

PATCH, SIDE, VISION_WIDTH = 8, 96, 32
IMAGE_TOKENS = 36
PROJECTORS = {"llama": "gemma3", "gemma3": "gemma3", "qwen2vl": "qwen2vl_merger", "qwen35": "qwen2vl_merger"}


def write_tiny_projector(path, kind):
    """`kind` is "gemma3", whose images attend both ways, or "qwen2vl_merger", whose images need M-RoPE."""
    writer, width = gguf.GGUFWriter(path, "clip"), VISION_WIDTH
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_bool("clip.use_gelu", True)
    writer.add_string("clip.projector_type", kind)
    sizes = {"embedding_length": width, "feed_forward_length": 2 * width, "block_count": 1, "projection_dim": WIDTH}
    sizes |= {"attention.head_count": 1, "image_size": SIDE, "patch_size": PATCH, "projector.scale_factor": 2}
    for name, size in sizes.items():
        writer.add_uint32(f"clip.vision.{name}", size)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-5)
    for name in ("mean", "std"):
        writer.add_array(f"clip.vision.image_{name}", [0.5] * 3)

    matrices = {f"v.blk.0.attn_{name}": (width, width) for name in ("q", "k", "v", "out")}
    matrices |= {"v.blk.0.ffn_up": (2 * width, width), "v.blk.0.ffn_down": (width, 2 * width)}
    matrices |= dict.fromkeys(("v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln"), (width,))
    patches = (width, 3, PATCH, PATCH)
    if kind == "gemma3":
        others = {"v.position_embd.weight": ((SIDE // PATCH) ** 2, width), "mm.soft_emb_norm.weight": (width,)}
        others |= {"mm.input_projection.weight": (width, WIDTH)}
    else:
        matrices |= {"mm.0": (4 * width, 4 * width), "mm.2": (WIDTH, 4 * width)}
        others = {"v.patch_embd.weight.1": patches}
    shapes = {f"{name}.weight": shape for name, shape in matrices.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in matrices.items()}
    random = np.random.default_rng(0)
    for name, shape in (shapes | others | {"v.patch_embd.weight": patches}).items():
        writer.add_tensor(name, _random_tensor(random, name, shape).astype(np.float32))
    return _write(writer, path)


def image(seed):
    """Returns a picture of noise, as the server takes it."""
    pixels = np.random.default_rng(seed).integers(256, size=3 * SIDE * SIDE, dtype=np.uint8)
    return base64.b64encode(f"P6 {SIDE} {SIDE} 255\n".encode() + pixels.tobytes()).decode()
