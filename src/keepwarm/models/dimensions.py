"""The sizes that every architecture's configuration states in the same words."""

from collections.abc import Mapping
from typing import Any

import gguf


def add_dimensions(writer: gguf.GGUFWriter, config: Mapping[str, Any]) -> None:
    writer.add_context_length(int(config["max_position_embeddings"]))
    writer.add_embedding_length(int(config["hidden_size"]))
    writer.add_block_count(int(config["num_hidden_layers"]))
    writer.add_feed_forward_length(int(config["intermediate_size"]))
    writer.add_head_count(int(config["num_attention_heads"]))
