"""Settings, as the engine's own parameter structures."""

import llama_cpp
import psutil

from keepwarm.settings import EngineSettings

ROW_TYPES = {
    "f32": 0,
    "f16": 1,
    "bf16": 30,
    "q8_0": 8,
    "q4_0": 2,
    "q4_1": 3,
    "iq4_nl": 20,
    "q5_0": 6,
    "q5_1": 7,
}
_FLASH_ATTENTION = {"auto": -1, "off": 0, "on": 1}


def model_params(settings: EngineSettings) -> llama_cpp.llama_model_params:
    params: llama_cpp.llama_model_params = llama_cpp.llama_model_default_params()
    params.n_gpu_layers = settings.gpu_layers
    return params


def context_params(settings: EngineSettings, tokens: int) -> llama_cpp.llama_context_params:
    params: llama_cpp.llama_context_params = llama_cpp.llama_context_default_params()
    params.n_ctx = tokens
    # A batch larger than one micro-batch corrupts a sliding window when it mixes sequences.
    params.n_batch = params.n_ubatch = min(settings.batch, settings.ubatch)
    params.n_seq_max = settings.parallel + 1  # one spare, to move rows through
    params.n_threads = params.n_threads_batch = settings.threads or psutil.cpu_count(logical=False) or 4
    params.flash_attn_type = _FLASH_ATTENTION[settings.flash_attention]
    params.type_k, params.type_v = ROW_TYPES[settings.key_type], ROW_TYPES[settings.value_type]
    params.kv_unified, params.swa_full, params.no_perf = True, False, True
    return params
