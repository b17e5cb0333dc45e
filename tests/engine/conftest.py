import pytest

from keepwarm.engine.model import Model
from keepwarm.settings import EngineSettings


@pytest.fixture(scope="module")
def vocabulary(tiny_model):
    model = Model(tiny_model("dense"), EngineSettings(), vocabulary_only=True)
    yield model.vocabulary
    model.close()
