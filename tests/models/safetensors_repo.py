"""A small Llama checkpoint as transformers writes it, and what transformers would compute from it."""

import json
import struct

import numpy as np

WIDTH, HEADS, KV_HEADS, HEAD, HIDDEN, VOCABULARY = 48, 4, 2, 32, 64, 64
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": 1,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
}
TOKENIZER = {
    "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]},
    "added_tokens": [{"id": 11, "content": "<|im_end|>", "special": True}],
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
}
LAYER = "model.layers.0"


def random_weights(tied=False):
    """Values that BF16 holds exactly, so every stored type has the same ones."""
    shapes = {
        "model.embed_tokens": (VOCABULARY, WIDTH),
        "model.norm": (WIDTH,),
        f"{LAYER}.input_layernorm": (WIDTH,),
        f"{LAYER}.post_attention_layernorm": (WIDTH,),
        f"{LAYER}.self_attn.q_proj": (HEADS * HEAD, WIDTH),
        f"{LAYER}.self_attn.k_proj": (KV_HEADS * HEAD, WIDTH),
        f"{LAYER}.self_attn.v_proj": (KV_HEADS * HEAD, WIDTH),
        f"{LAYER}.self_attn.o_proj": (WIDTH, HEADS * HEAD),
        f"{LAYER}.mlp.gate_proj": (HIDDEN, WIDTH),
        f"{LAYER}.mlp.up_proj": (HIDDEN, WIDTH),
        f"{LAYER}.mlp.down_proj": (WIDTH, HIDDEN),
    } | ({} if tied else {"lm_head": (VOCABULARY, WIDTH)})
    rng = np.random.default_rng(0)
    return {
        f"{name}.weight": rng.integers(-32, 32, shape) / 128 + (len(shape) == 1)
        for name, shape in shapes.items()
    }


def safetensors(weights, stored):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in weights.items():
        single = values.astype("<f4")
        encoded = (single.view("<u4") >> 16).astype("<u2") if stored == "BF16" else single
        raw = (values.astype("<f2") if stored == "F16" else encoded).tobytes()
        header[name] = {"dtype": stored, "shape": values.shape, "data_offsets": [len(data), len(data + raw)]}
        data += raw
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def repository(weights, stored="BF16", sharded=False, tokenizer=TOKENIZER, **config):
    documents = {
        "config.json": CONFIG | config,
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": {"eos_token": "<|im_end|>"},
    }
    places = {
        name: f"part-{i % 2}.safetensors" if sharded else "model.safetensors"
        for i, name in enumerate(weights)
    }
    if sharded:
        documents["model.safetensors.index.json"] = {"weight_map": places}
    files = {name: json.dumps(document).encode() for name, document in documents.items()}
    for file in sorted(set(places.values())):
        files[file] = safetensors({name: weights[name] for name in weights if places[name] == file}, stored)
    return files | {"chat_template.jinja": b"{{ messages }}"}


def expected_logits(weights, tokens, frequencies, gain=1.0):
    """After the last token. `frequencies` and `gain` describe the rotary embedding."""
    w = {
        name.removeprefix(f"{LAYER}.").removesuffix(".weight"): v.astype(float) for name, v in weights.items()
    }

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + CONFIG["rms_norm_eps"]) * w[name]

    def heads(x, name):
        split = (x @ w[f"self_attn.{name}_proj"].T).reshape(len(x), -1, HEAD)
        return split.repeat(HEADS // split.shape[1], axis=1)

    def rotate(x):
        turned = (x[..., : HEAD // 2] + 1j * x[..., HEAD // 2 :]) * gain
        turned *= np.exp(1j * np.outer(np.arange(len(x)), frequencies))[:, None]
        return np.concatenate([turned.real, turned.imag], -1)

    x = w["model.embed_tokens"][tokens]
    normed = norm(x, "input_layernorm")
    scores = np.exp(
        np.einsum("hd,thd->ht", rotate(heads(normed, "q"))[-1], rotate(heads(normed, "k"))) / HEAD**0.5
    )
    mixed = np.einsum("ht,thd->hd", scores / scores.sum(-1, keepdims=True), heads(normed, "v"))
    x = x[-1] + w["self_attn.o_proj"] @ mixed.ravel()
    normed = norm(x, "post_attention_layernorm")
    gate = w["mlp.gate_proj"] @ normed
    x += w["mlp.down_proj"] @ (gate / (1 + np.exp(-gate)) * (w["mlp.up_proj"] @ normed))
    return w.get("lm_head", w["model.embed_tokens"]) @ norm(x, "model.norm")
