import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from keepwarm.models.hub import fetch_model
from tests.support.models import BUILD, SMOLLM2, random_model

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model():
    """`tiny_model(kind)` is the file of a dense, swa, hybrid or recurrent model with random weights."""
    return random_model


@pytest.fixture(scope="session")
def smollm2():
    """A trained chat model, downloaded and converted as `-hf` does it."""
    return fetch_model(SMOLLM2)


@pytest.fixture(scope="session")
def llama_source():
    """The llama.cpp source tree, for its chat templates and vocabularies."""
    source = Path(os.environ.get("KEEPWARM_LLAMA_SOURCE", BUILD / "llama.cpp"))
    if not (source / "models").is_dir():
        pytest.fail(f"{source} does not hold the llama.cpp source: `make test` unpacks it")
    return source
