"""Random LoRA adapters for the tests' models."""

import gguf
import numpy as np

from keepwarm.engine.header import read_metadata, read_tensor_sizes
from tests.support.gguf_files import finish

RANK = 4


def write_adapter(model, path, seed=0, invocation=()):
    """It adapts the output of every block of an F16 model. With an `invocation`, it is an activated LoRA."""
    rng, metadata = np.random.default_rng(seed), read_metadata(model)
    out = gguf.GGUFWriter(path, family := metadata["general.architecture"])
    out.add_type(gguf.GGUFType.ADAPTER)
    out.add_string(gguf.Keys.Adapter.TYPE, "lora")
    out.add_float32(gguf.Keys.Adapter.LORA_ALPHA, RANK)
    if invocation:
        kinds = gguf.GGUFValueType
        out.add_key_value("adapter.alora.invocation_tokens", list(invocation), kinds.ARRAY, kinds.UINT32)
    rows = metadata[f"{family}.embedding_length"]
    for name, size in read_tensor_sizes(model).items():
        if name.endswith((".attn_output.weight", ".ssm_out.weight")):
            columns = size // 2 // rows
            out.add_tensor(f"{name}.lora_a", rng.standard_normal((RANK, columns), np.float32) / columns**0.5)
            out.add_tensor(f"{name}.lora_b", rng.standard_normal((rows, RANK), np.float32) / RANK**0.5)
    finish(out)
    return path
