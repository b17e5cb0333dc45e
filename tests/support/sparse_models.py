"""Tiny models of the sparse-attention architectures, whose state the engine cannot copy by range.

Only their metadata is given here. The engine lays out the tensors, and they are filled at random.
"""

import ctypes
import hashlib
from ctypes import c_char_p, c_int, c_int64, c_void_p
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from filelock import FileLock

from keepwarm.engine.ggml import function
from tests.support.gguf_files import finish
from tests.support.models import BUILD, TEMPLATE, add_tokenizer

_SHARED = {
    "context_length": 262144,
    "embedding_length": 64,
    "feed_forward_length": 64,
    "expert_feed_forward_length": 64,
    "expert_count": 2,
    "expert_used_count": 2,
    "attention.head_count": 2,
    "attention.head_count_kv": 1,
    "attention.key_length": 64,
    "attention.value_length": 64,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "attention.indexer.head_count": 2,
    "attention.indexer.key_length": 128,
    "attention.indexer.top_k": 65536,  # all, so that rounding cannot change which are chosen
    "rope.dimension_count": 32,
}
METADATA = {
    "qwen4exp": {
        "block_count": 2,
        "full_attention_interval": 2,
        "expert_shared_feed_forward_length": 64,
        "attention.compress_ratios": [4, 4],
        "hyper_connection.count": 4,
        "hyper_connection.low_rank": 8,
        "embedding_length_per_layer_input": 16,
        "ple.layers": [0],
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": 2,
        "ple.conv_kernel": 4,
        "ple.eos_token_id": 2,
        "ple.layer_multipliers": (7, 11, 13),
        "ple.head_offsets": (0, 100, 200, 300),
        "ple.head_vocab_sizes": (100, 100, 100, 100),
        "rope.dimension_sections": [8, 4, 4, 0],
        "ssm.conv_kernel": 4,
        "ssm.inner_size": 64,
        "ssm.state_size": 32,
        "ssm.time_step_rank": 2,
        "ssm.group_count": 2,
    },
    "deepseek4": {
        "block_count": 3,
        "hash_layer_count": 0,
        "expert_shared_count": 1,
        "expert_weights_scale": 1.0,
        "expert_weights_norm": True,
        "expert_gating_func": 4,
        "swiglu_clamp_exp": 10.0,
        "attention.q_lora_rank": 32,
        "attention.sliding_window": 32,
        "attention.output_group_count": 2,
        "attention.output_lora_rank": 32,
        "attention.compress_rope_freq_base": 160000.0,
        "attention.compress_ratios": [0, 4, 128],
        "hyper_connection.count": 4,
        "hyper_connection.sinkhorn_iterations": 2,
        "hyper_connection.epsilon": 1e-6,
    },
    "minimax-m3": {
        "block_count": 2,
        "leading_dense_block_count": 1,
        "expert_shared_count": 1,
        "expert_gating_func": 2,
        "attention.head_count_kv": 2,
        "attention.indexer.block_size": 4,
        "attention.indexer.local_blocks": 1,
    },
}


class _Options(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", c_void_p))


def sparse_model(architecture):
    """The model's file. It is written again only when this module or the template changes."""
    key = hashlib.sha256(Path(__file__).read_bytes() + TEMPLATE.read_bytes()).hexdigest()[:12]
    path = BUILD / "models" / key / f"{architecture}.gguf"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            part = path.with_suffix(".part")
            _write(part, architecture, {})
            _write(part, architecture, _random_tensors(part))
            part.replace(path)
    return path


def _write(path, architecture, tensors):
    out = gguf.GGUFWriter(path, architecture)
    add_tokenizer(out)
    out.add_chat_template(TEMPLATE.read_text(encoding="utf-8"))
    adders = {int: out.add_uint32, float: out.add_float32, bool: out.add_bool, list: out.add_array}
    kinds = gguf.GGUFValueType  # a tuple stands for an array of 64-bit numbers
    adders[tuple] = lambda key, value: out.add_key_value(key, list(value), kinds.ARRAY, kinds.UINT64)
    for key, value in (_SHARED | METADATA[architecture]).items():
        adders[type(value)](f"{architecture}.{key}", value)
    for name, values in tensors.items():
        out.add_tensor(name, values)
    finish(out)


def _random_tensors(metadata_file):
    rng, tensors = np.random.default_rng(0), {}

    def fill(tensor, _):
        name = function("ggml_get_name", c_char_p, c_void_p)(tensor).decode()
        sizes = (c_int64 * 4).from_address(tensor + 16)  # after the tensor's type and its buffer
        shape = tuple(sizes[: function("ggml_n_dims", c_int, c_void_p)(tensor)])[::-1]
        if "norm" in name or name.endswith("scale"):
            tensors[name] = np.ones(shape, np.float32)
        elif name.endswith("ssm_a"):
            tensors[name] = np.full(shape, -0.02, np.float32)  # slow decay: a stale state shows
        else:
            tensors[name] = (rng.standard_normal(shape) / shape[-1] ** 0.5).astype(np.float32)

    read = function("gguf_init_from_file", c_void_p, c_char_p, _Options)
    metadata, callback = (
        read(bytes(metadata_file), _Options(True)),
        llama_cpp.llama_model_set_tensor_data_t(fill),
    )
    model = llama_cpp.llama_model_init_from_user(
        metadata, callback, None, llama_cpp.llama_model_default_params()
    )
    assert model
    llama_cpp.llama_model_free(model)
    function("gguf_free", None, c_void_p)(metadata)
    return tensors
