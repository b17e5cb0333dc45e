import logging
import os
import zlib
from collections import defaultdict
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from keepwarm.models.hub import fetch_model
from tests.support.models import BUILD, SMOLLM2, random_model
from tests.support.sparse_models import METADATA, sparse_model

os.environ["KEEPWARM_RELEASES_URL"] = "http://127.0.0.1:0"  # so that no test can reach the real releases

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run slow tests, and every case of sampled ones")


def pytest_collection_modifyitems(config, items):
    """A sampled test's name picks its one case, so that the tests together cover every kind of model."""
    asks_by_name = config.option.keyword or any("::" in argument for argument in config.args)
    if config.getoption("--all") or asks_by_name:
        return
    cases, left_out = defaultdict(list), {item for item in items if item.get_closest_marker("slow")}
    for item in items:
        if item.get_closest_marker("sampled"):
            cases[item.path, item.originalname].append(item)
    for (_, name), group in cases.items():
        left_out |= set(group) - {group[zlib.crc32(name.encode()) % len(group)]}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(autouse=True)
def logging_as_it_was():
    """A command that runs in this process sets up logging, on a stream that its test then closes."""
    levels = {logger: logger.level for logger in (logging.root, logging.getLogger("keepwarm"))}
    yield
    for logger, level in levels.items():
        logger.setLevel(level)
    logging.root.handlers[:] = [
        each for each in logging.root.handlers if type(each) is not logging.StreamHandler
    ]


@pytest.fixture(scope="session")
def tiny_model():
    """`tiny_model(kind)` has random weights: dense, swa, hybrid, recurrent, or a sparse architecture."""
    return lambda kind: sparse_model(kind) if kind in METADATA else random_model(kind)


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
