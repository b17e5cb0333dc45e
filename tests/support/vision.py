"""Models that see, their projectors, and pictures to show them. All weights are random.

The `hybrid` projector is Qwen3-VL's: M-RoPE, and a cell for each 32x32 pixels. The `swa` one is Gemma 3's:
non-causal, and always 16 cells. The `dense` one is SmolVLM's: causal, and cut into tiles of 16 cells.
"""

import base64
import hashlib
import io
from pathlib import Path

import gguf
import numpy as np
from PIL import Image

from tests.support import models
from tests.support.gguf_files import written_once
from tests.support.models import ARCHITECTURES, BUILD, SIZES, TEMPLATE

TOKENS = 2000
_SPARE_TOKENS = ("<issue_start>", "<issue_closed>")
_TAGS = {
    "hybrid": ("<|vision_start|>", "<|vision_end|>"),
    "mtp": ("<|vision_start|>", "<|vision_end|>"),
    "swa": ("<start_of_image>", "<end_of_image>"),
    "dense": ("<fake_token_around_image>", "<global-img>"),
}
_WIDTH, _PATCH, _GRID = 32, 16, 8  # the encoder's width; pixels along a patch; patches along an image


class _Renaming(gguf.GGUFWriter):
    """Gives two spare control tokens the names that libmtmd puts around an image."""

    def __init__(self, path, kind):
        super().__init__(path, ARCHITECTURES[kind])
        self._names = dict(zip(_SPARE_TOKENS, _TAGS[kind], strict=True))

    def add_token_list(self, tokens):
        super().add_token_list([self._names.get(token, token) for token in tokens])


def vision_model(kind, size="tiny", tokens=TOKENS):
    """A short vocabulary makes it quick to load. With `tokens=None` it has SmolLM2's."""

    def fill(path):
        models.add_model(out := _Renaming(path, kind), kind, SIZES[size], TEMPLATE.read_text("utf-8"), tokens)
        return out

    return _written(f"{kind}-{size}-{tokens or 'all'}-vision.gguf", fill)


def projector(kind, size="tiny", seed=0):
    def fill(path):
        _add_projector(out := gguf.GGUFWriter(path, "clip"), kind, SIZES[size].width, seed)
        return out

    return _written(f"mmproj-{kind}-{size}-{seed}.gguf", fill)


def noise(seed, width=128, height=96):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def in_base64(file):
    return base64.b64encode(file).decode()


def picture(seed, width=128, height=96):
    """A PNG of noise, in base64."""
    return in_base64(saved(noise(seed, width, height)))


def image_part(data, media_type="image/png"):
    return {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{data}"}}


def _written(name, fill):
    sources = b"".join(Path(file).read_bytes() for file in (__file__, models.__file__, TEMPLATE))
    return written_once(BUILD / "models" / hashlib.sha256(sources).hexdigest()[:12] / name, fill)


def _add_projector(out, kind, text_width, seed):
    rng = np.random.default_rng(seed)

    def random(*shape):
        return (rng.standard_normal(shape) / np.prod(shape[1:]) ** 0.5).astype(np.float32)

    def linear(name, *shape):
        out.add_tensor(f"{name}.weight", random(*shape).astype(np.float16))
        out.add_tensor(f"{name}.bias", np.zeros(shape[0], np.float32))

    def norm(name):
        out.add_tensor(f"{name}.weight", np.ones(_WIDTH, np.float32))

    out.add_clip_has_vision_encoder(True)
    out.add_vision_image_size(_GRID * _PATCH)
    out.add_vision_patch_size(_PATCH)
    out.add_vision_image_mean([0.5] * 3)
    out.add_vision_image_std([0.5] * 3)
    out.add_vision_embedding_length(_WIDTH)
    out.add_vision_feed_forward_length(2 * _WIDTH)
    out.add_vision_projection_dim(text_width)
    out.add_vision_block_count(1)
    out.add_vision_head_count(1)
    out.add_vision_attention_layernorm_eps(1e-6)
    out.add_vision_use_gelu(True)

    linear("v.patch_embd", _WIDTH, 3, _PATCH, _PATCH)
    out.add_tensor("v.position_embd.weight", random(_GRID * _GRID, _WIDTH))
    linear("v.blk.0.attn_qkv", 3 * _WIDTH, _WIDTH)
    linear("v.blk.0.attn_out", _WIDTH, _WIDTH)
    linear("v.blk.0.ffn_up", 2 * _WIDTH, _WIDTH)
    linear("v.blk.0.ffn_down", _WIDTH, 2 * _WIDTH)
    for name in ("v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln"):
        norm(name)

    if kind == "swa":
        out.add_clip_projector_type("gemma3")
        out.add_vision_projector_scale_factor(2)
        norm("mm.soft_emb_norm")
        out.add_tensor("mm.input_projection.weight", random(text_width, _WIDTH).T.copy())
    elif kind == "dense":
        out.add_clip_projector_type("idefics3")
        out.add_vision_projector_scale_factor(2)
        out.add_vision_preproc_image_size(2 * _GRID * _PATCH)
        out.add_tensor("mm.model.fc.weight", random(text_width, 4 * _WIDTH))
    else:
        out.add_clip_projector_type("qwen3vl_merger")
        out.add_vision_spatial_merge_size(2)
        second_frame = random(_WIDTH, 3, _PATCH, _PATCH)  # a still image counts as two equal frames
        out.add_tensor("v.patch_embd.weight.1", second_frame.astype(np.float16))
        linear("mm.0", 4 * _WIDTH, 4 * _WIDTH)
        linear("mm.2", text_width, 4 * _WIDTH)
