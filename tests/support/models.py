"""Small GGUF models, one for each way that llama.cpp keeps sequence state.

They are real architectures with seeded random weights: they talk nonsense, but their state, its cost
and its restore rules are the real ones. `tiny` is for tests; `small` is heavy enough for prefill to
dominate a timing. `python -m tests.support.models hybrid --size small` prints a model's path.
"""

import argparse
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download, try_to_load_from_cache

from tests.support.gguf_files import written_once

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ARCHITECTURES = {"dense": "llama", "swa": "gemma3", "hybrid": "qwen35", "recurrent": "mamba"}
KINDS = tuple(ARCHITECTURES)
ARCHITECTURES["mtp"] = "qwen35"  # the hybrid, with a head that is right about half the time
TEMPLATE = Path(__file__).with_name("template.jinja")
BUILD = Path(__file__).parents[2] / "build"
_TAGS = [f"<{end}{tag}>" for tag in ("think", "tool_call", "tool_response") for end in ("", "/")]


@dataclass(frozen=True)
class Size:
    width: int
    layers: int
    heads: int
    kv_heads: int
    head: int
    window: int


SIZES = {"tiny": Size(64, 4, 2, 1, 32, 64), "small": Size(384, 12, 6, 2, 64, 512)}


def random_model(kind: str, size: str = "tiny", template: Path = TEMPLATE) -> Path:
    """The model's file. It is written again only when this module or the template changes."""
    source = template.read_text(encoding="utf-8")
    key = hashlib.sha256(Path(__file__).read_bytes() + source.encode()).hexdigest()[:12]
    path = BUILD / "models" / key / (f"{kind}.gguf" if size == "tiny" else f"{kind}-{size}.gguf")

    def fill(draft: Path) -> gguf.GGUFWriter:
        add_model(out := gguf.GGUFWriter(draft, ARCHITECTURES[kind]), kind, SIZES[size], source)
        return out

    return written_once(path, fill)


def smollm2_file(name: str) -> Path:
    cached = try_to_load_from_cache(SMOLLM2, name)
    return Path(cached if isinstance(cached, str) else hf_hub_download(SMOLLM2, name))


def add_tokenizer(out: gguf.GGUFWriter, most: int | None = None) -> int:
    """SmolLM2's, or its first tokens, with Qwen's tags as user-defined ones. Returns their number."""
    spec = json.loads(smollm2_file("tokenizer.json").read_bytes())
    vocab = spec["model"]["vocab"]
    control = {token["id"] for token in spec["added_tokens"]}
    tokens = sorted(vocab, key=vocab.get)[:most]
    merges = [m if isinstance(m, str) else " ".join(m) for m in spec["model"]["merges"]]
    kind = gguf.TokenType
    types = [kind.CONTROL if i in control else kind.NORMAL for i in range(len(tokens))]
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(tokens + _TAGS)
    out.add_token_types(types + [kind.USER_DEFINED] * len(_TAGS))
    out.add_token_merges([m for m in merges if not most or vocab[m.replace(" ", "")] < most])
    out.add_bos_token_id(vocab["<|im_start|>"])
    out.add_eos_token_id(vocab["<|im_end|>"])
    out.add_add_bos_token(False)
    return len(tokens) + len(_TAGS)


def add_model(out: gguf.GGUFWriter, kind: str, s: Size, template: str, tokens: int | None = None) -> None:
    rng = np.random.default_rng(0)
    has_head, kind = kind == "mtp", kind.replace("mtp", "hybrid")
    # A loud embedding makes the last token decide much, so that a head which passes it on is often right.
    loudness = 8 * s.layers**0.5

    def matrix(name: str, rows: int, columns: int, dtype: type = np.float16, gain: float = 1.0) -> None:
        out.add_tensor(name, (gain * rng.standard_normal((rows, columns)) / columns**0.5).astype(dtype))

    def constant(name: str, shape: int | tuple[int, int], value: float = 1.0) -> None:
        out.add_tensor(name, np.full(shape, value, np.float32))

    def attention(block: str, gated: bool, normed: bool) -> None:
        matrix(f"{block}.attn_q.weight", s.heads * s.head * (2 if gated else 1), s.width)
        matrix(f"{block}.attn_k.weight", s.kv_heads * s.head, s.width)
        matrix(f"{block}.attn_v.weight", s.kv_heads * s.head, s.width)
        matrix(f"{block}.attn_output.weight", s.width, s.heads * s.head)
        if normed:
            constant(f"{block}.attn_q_norm.weight", s.head)
            constant(f"{block}.attn_k_norm.weight", s.head)

    def delta_net(block: str) -> None:
        inner = s.heads * s.head
        matrix(f"{block}.attn_qkv.weight", 3 * inner, s.width)
        matrix(f"{block}.attn_gate.weight", inner, s.width)
        matrix(f"{block}.ssm_conv1d.weight", 3 * inner, 4, np.float32)
        constant(f"{block}.ssm_dt.bias", s.heads, -2.0)
        constant(f"{block}.ssm_a", s.heads, -0.02)  # slow decay: a stale state shows in the logits
        matrix(f"{block}.ssm_beta.weight", s.heads, s.width)
        matrix(f"{block}.ssm_alpha.weight", s.heads, s.width)
        constant(f"{block}.ssm_norm.weight", s.head)
        matrix(f"{block}.ssm_out.weight", s.width, inner)

    def mamba(block: str) -> None:
        inner = 2 * s.width
        matrix(f"{block}.ssm_in.weight", 2 * inner, s.width)
        matrix(f"{block}.ssm_conv1d.weight", inner, 4, np.float32)
        constant(f"{block}.ssm_conv1d.bias", inner, 0.0)
        matrix(f"{block}.ssm_x.weight", 32 + 2 * 16, inner)
        matrix(f"{block}.ssm_dt.weight", inner, 32)
        constant(f"{block}.ssm_dt.bias", inner, -2.0)
        constant(f"{block}.ssm_a", (inner, 16), -0.02)
        constant(f"{block}.ssm_d", inner)
        matrix(f"{block}.ssm_out.weight", s.width, inner)

    n_vocab = add_tokenizer(out, tokens)
    out.add_chat_template(template)
    out.add_context_length(262144)
    out.add_embedding_length(s.width)
    out.add_block_count(s.layers + has_head)
    out.add_layer_norm_rms_eps(1e-6)
    out.add_feed_forward_length(0 if kind == "recurrent" else 4 * s.width)
    out.add_head_count(0 if kind == "recurrent" else s.heads)
    if kind != "recurrent":
        out.add_head_count_kv(s.kv_heads)
        out.add_key_length(s.head)
        out.add_value_length(s.head)
        out.add_rope_dimension_count(s.head)
    if kind == "swa":
        out.add_sliding_window(s.window)
        out.add_sliding_window_pattern(4)
    if kind == "hybrid":
        out.add_rope_dimension_sections([s.head // 4, s.head // 8, s.head // 8, 0])
        out.add_ssm_conv_kernel(4)
        out.add_ssm_inner_size(s.heads * s.head)
        out.add_ssm_state_size(s.head)
        out.add_ssm_time_step_rank(s.heads)
        out.add_ssm_group_count(s.heads)
    if kind == "recurrent":
        out.add_ssm_conv_kernel(4)
        out.add_ssm_inner_size(2 * s.width)
        out.add_ssm_state_size(16)
        out.add_ssm_time_step_rank(32)

    matrix("token_embd.weight", n_vocab, s.width, gain=loudness * s.width**0.5 if has_head else 1.0)
    matrix("output.weight", n_vocab, s.width)
    constant("output_norm.weight", s.width)
    for layer in range(s.layers + has_head):
        block = f"blk.{layer}"
        constant(f"{block}.attn_norm.weight", s.width)
        if kind == "recurrent":
            mamba(block)
            continue
        if kind == "hybrid" and layer % 4 != 3 and layer < s.layers:
            delta_net(block)
        else:
            attention(block, gated=kind == "hybrid", normed=kind != "dense")
        norms = {
            "dense": ["ffn_norm"],
            "hybrid": ["post_attention_norm"],
            "swa": ["ffn_norm", "post_attention_norm", "post_ffw_norm"],
        }
        for norm in norms[kind]:
            constant(f"{block}.{norm}.weight", s.width)
        matrix(f"{block}.ffn_gate.weight", 4 * s.width, s.width)
        matrix(f"{block}.ffn_up.weight", 4 * s.width, s.width)
        matrix(f"{block}.ffn_down.weight", s.width, 4 * s.width)
    if has_head:
        out.add_nextn_predict_layers(1)
        head, hidden = f"blk.{s.layers}.nextn", 0.5 * rng.standard_normal((s.width, s.width)) / s.width**0.5
        projection = np.hstack([loudness * np.eye(s.width), hidden])
        out.add_tensor(f"{head}.eh_proj.weight", projection.astype(np.float16))
        constant(f"{head}.enorm.weight", s.width)
        constant(f"{head}.hnorm.weight", s.width)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=ARCHITECTURES)
    parser.add_argument("--size", choices=SIZES, default="tiny")
    parser.add_argument("--template", type=Path, default=TEMPLATE, help="a Jinja chat template to embed")
    print(random_model(**vars(parser.parse_args())))
