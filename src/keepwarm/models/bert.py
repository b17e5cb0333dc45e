"""The BERT architecture, as a sentence embedder or a cross-encoder, in llama.cpp's terms."""

import json
import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import gguf
from gguf.utility import SafetensorsLocal

from keepwarm.models.dimensions import add_dimensions
from keepwarm.models.refusal import NotConvertible
from keepwarm.models.snapshot import Snapshot
from keepwarm.models.tensors import Tensor, stored_values, target_name

log = logging.getLogger(__name__)

_POOLINGS = {
    ("pooling_mode_mean_tokens",): gguf.PoolingType.MEAN,
    ("pooling_mode_cls_token",): gguf.PoolingType.CLS,
}
_HEAD = {"pooler.dense": "cls", "classifier": "cls.output"}
_ADDED_TO_ROWS = ("position_embd.weight", "token_types.weight")


class Bert:
    architecture = "bert"

    def __init__(self, config: Mapping[str, Any], snapshot: Snapshot) -> None:
        for key, usual in {"hidden_act": "gelu", "position_embedding_type": "absolute"}.items():
            if config.get(key, usual) != usual:
                raise NotConvertible(f"its {key} is {config[key]}")
        self._config = config
        self._ranks = "BertForSequenceClassification" in config.get("architectures", ())
        if self._ranks and len(config.get("id2label", "")) != 1:
            raise NotConvertible("it sorts texts into classes, and gives no one score")
        self._pooling = gguf.PoolingType.RANK if self._ranks else _pooling(snapshot)

    def add_metadata(self, writer: gguf.GGUFWriter) -> None:
        config = self._config
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
        add_dimensions(writer, config)
        writer.add_layer_norm_eps(config.get("layer_norm_eps", 1e-12))
        writer.add_token_type_count(int(config.get("type_vocab_size", 2)))
        writer.add_causal_attention(False)
        writer.add_pooling_type(self._pooling)
        if self._ranks:
            log.warning("the engine has no token types, so this reranker's scores differ from its makers'")

    def add_tokenizer(self, writer: gguf.GGUFWriter, folder: Path) -> None:
        spec = json.loads((folder / "tokenizer.json").read_bytes())
        if spec["model"].get("type", "WordPiece") != "WordPiece":
            raise NotConvertible(f"its tokenizer is {spec['model']['type']}, not WordPiece")
        ids, normalizer = spec["model"]["vocab"], spec["normalizer"]
        controls = {added["content"] for added in spec["added_tokens"] if added["special"]}
        texts = {index: text for text, index in ids.items()}
        tokens = [texts.get(index, f"[PAD{index}]") for index in range(self._config["vocab_size"])]
        writer.add_tokenizer_model("bert")
        # WordPiece marks the pieces that go on with a word; the engine, those that start one.
        writer.add_token_list([text if text in controls else _respelled(text) for text in tokens])
        kinds = gguf.TokenType
        writer.add_token_types([kinds.CONTROL if text in controls else kinds.NORMAL for text in tokens])
        strips = (
            normalizer["lowercase"] if normalizer["strip_accents"] is None else normalizer["strip_accents"]
        )
        writer.add_bool("tokenizer.ggml.normalizer.lowercase", normalizer["lowercase"])
        writer.add_bool("tokenizer.ggml.normalizer.strip_accents", strips)
        writer.add_unk_token_id(ids["[UNK]"])
        writer.add_bos_token_id(ids["[CLS]"])
        writer.add_sep_token_id(ids["[SEP]"])
        # A pair is then [CLS] query [SEP] document [SEP].
        writer.add_eos_token_id(ids["[SEP]"])
        writer.add_add_eos_token(True)
        writer.add_add_sep_token(False)

    def tensors(self, shards: list[Path]) -> list[Tensor]:
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, self._config["num_hidden_layers"])
        tensors = []
        for shard in shards:
            with SafetensorsLocal(shard) as stored:
                for name, tensor in stored.items():
                    module, _, part = name.removeprefix("bert.").rpartition(".")
                    if part == "position_ids" or (module in _HEAD and not self._ranks):
                        continue
                    target = target_name(names, f"{_HEAD.get(module, module)}.{part}", tensor)
                    values = partial(stored_values, tensor)
                    tensors.append(Tensor(target, tensor.shape, values, is_exact=target in _ADDED_TO_ROWS))
        return tensors


def _respelled(text: str) -> str:
    return text.removeprefix("##") if text.startswith("##") else f"\u2581{text}"


def _pooling(snapshot: Snapshot) -> gguf.PoolingType:
    """As Sentence Transformers would pool. A step after that, other than normalising, is not converted."""
    if "modules.json" not in snapshot.files:
        raise NotConvertible("it has no modules.json, which says how a BERT's output becomes an embedding")
    modules = json.loads(snapshot.get("modules.json").read_bytes())
    steps = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    if others := steps.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise NotConvertible(f"it has a {min(others)} step")
    config = json.loads(snapshot.get(f"{steps['Pooling']}/config.json").read_bytes())
    modes = tuple(key for key, is_on in config.items() if key.startswith("pooling_mode") and is_on)
    if modes not in _POOLINGS:
        raise NotConvertible(f"it pools by {' and '.join(modes)}")
    return _POOLINGS[modes]
