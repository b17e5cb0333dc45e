from functools import cache

import pytest

from keepwarm.engine.model import Model
from keepwarm.settings import EngineSettings


@pytest.fixture(scope="package")
def vocabulary_of(tiny_model, llama_source):
    """`vocabulary_of(name)`: "tiny", or one of llama.cpp's vocabularies."""

    @cache
    def load(name):
        path = tiny_model("dense") if name == "tiny" else llama_source / "models" / f"ggml-vocab-{name}.gguf"
        return Model(path, EngineSettings(), vocabulary_only=True)

    return lambda name: load(name).vocabulary


@pytest.fixture(scope="package")
def vocabulary(vocabulary_of):
    return vocabulary_of("tiny")
