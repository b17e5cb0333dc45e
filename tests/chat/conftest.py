import functools
from pathlib import Path

import pytest

from tests.chat.chats import renderer_for
from tests.chat.vocabularies import controls_in, load, write_sentencepiece


@pytest.fixture(scope="session")
def own_template():
    return (Path(__file__).parents[1] / "support/template.jinja").read_text()


@pytest.fixture(scope="session")
def chatml_vocabulary(tiny_model):
    return load(tiny_model("dense"))


@pytest.fixture(scope="session")
def renderer(chatml_vocabulary, own_template):
    return renderer_for(chatml_vocabulary, own_template)


@pytest.fixture(scope="session")
def template_sources(llama_source):
    return {
        path.stem: path.read_text() for path in sorted((llama_source / "models/templates").glob("*.jinja"))
    }


@pytest.fixture(scope="session")
def wide_vocabulary(template_sources, tmp_path_factory):
    """Has the control tokens of all of llama.cpp's templates."""
    path = tmp_path_factory.mktemp("vocabulary") / "wide.gguf"
    return write_sentencepiece(path, controls_in(template_sources.values()))


@pytest.fixture(scope="session")
def published(template_sources, wide_vocabulary):
    """`published(name)` is a renderer for one of llama.cpp's templates."""
    return functools.cache(lambda name: renderer_for(wide_vocabulary, template_sources[name]))
