"""The Llama architecture: its configuration and weights, in llama.cpp's terms."""

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

from keepwarm.models.dimensions import add_dimensions
from keepwarm.models.refusal import NotConvertible
from keepwarm.models.tensors import Tensor, stored_values, target_name
from keepwarm.models.tokenizer import add_tokenizer

_YARN_TUNING = {"beta_fast": 32, "beta_slow": 1, "attention_factor": None, "mscale": None, "truncate": True}


class Llama:
    architecture = "llama"

    def __init__(self, config: Mapping[str, Any]) -> None:
        kind = config.get("model_type")
        if kind != "llama" and not (kind == "mistral" and config.get("sliding_window") is None):
            raise NotConvertible(f"its architecture is {kind}, and only Llama's and BERT's are converted")
        if config.get("quantization_config"):
            raise NotConvertible("its safetensors are quantized")
        if config.get("hidden_act", "silu") != "silu":
            raise NotConvertible(f"its activation is {config['hidden_act']}")
        self._config = config
        self._vocabulary_size: int = config["vocab_size"]
        self._heads: int = config["num_attention_heads"]
        self._kv_heads: int = config.get("num_key_value_heads") or self._heads
        self._head: int = config.get("head_dim") or config["hidden_size"] // self._heads
        self._rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        self._rope_type: str = self._rope.get("rope_type") or self._rope.get("type") or "default"
        self._rope_base: float = self._rope.get("rope_theta") or config.get("rope_theta") or 10000.0

    def add_metadata(self, writer: gguf.GGUFWriter) -> None:
        config = self._config
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
        add_dimensions(writer, config)
        writer.add_head_count_kv(self._kv_heads)
        writer.add_key_length(self._head)
        writer.add_value_length(self._head)
        writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
        writer.add_rope_dimension_count(self._head)
        writer.add_rope_freq_base(self._rope_base)
        tuned = any(self._rope.get(key, usual) != usual for key, usual in _YARN_TUNING.items())
        if self._rope_type in ("linear", "yarn") and not tuned:
            writer.add_rope_scaling_type(gguf.RopeScalingType(self._rope_type))
            writer.add_rope_scaling_factor(self._rope["factor"])
            if original := self._rope.get("original_max_position_embeddings"):
                writer.add_rope_scaling_orig_ctx_len(original)
        elif self._rope_type not in ("default", "llama3"):
            raise NotConvertible(f"its rope scaling is {self._rope}")

    def add_tokenizer(self, writer: gguf.GGUFWriter, folder: Path) -> None:
        add_tokenizer(writer, folder, self._vocabulary_size)

    def tensors(self, shards: list[Path]) -> list[Tensor]:
        """With tied embeddings there is no output matrix, and the engine uses the input's."""
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, self._config["num_hidden_layers"])
        tensors = []
        for shard in shards:
            with SafetensorsLocal(shard) as stored:
                for name, tensor in stored.items():
                    if name.endswith("rotary_emb.inv_freq"):  # the engine computes these
                        continue
                    target = target_name(names, name, tensor)
                    tensors.append(Tensor(target, tensor.shape, partial(self._read, name, tensor)))
        if self._rope_type == "llama3":
            tensors.append(Tensor("rope_freqs.weight", (self._head // 2,), self._llama3_divisors))
        return tensors

    def _read(self, name: str, tensor: LocalTensor) -> NDArray[Any]:
        values = stored_values(tensor)
        if heads := {"q_proj": self._heads, "k_proj": self._kv_heads}.get(name.split(".")[-2]):
            # transformers rotates a head's two halves against each other; llama.cpp, neighbours.
            values = values.reshape(heads, 2, self._head // 2, -1).swapaxes(1, 2).reshape(tensor.shape)
        return values

    def _llama3_divisors(self) -> NDArray[Any]:
        """Slow rotations are slowed by `factor`, fast ones are kept, and those between are blended."""
        rope = self._rope
        frequencies = self._rope_base ** -(np.arange(0, self._head, 2) / self._head)
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        return np.asarray(1 / (kept + (1 - kept) / rope["factor"]))
