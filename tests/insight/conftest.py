import pytest

from tests.support.server import serve


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="package")
def server(tiny_model, folder):
    with serve(tiny_model("hybrid"), "--cache-dir", folder) as running:
        yield running


@pytest.fixture(scope="package")
def locked(tiny_model):
    with serve(tiny_model("hybrid"), "--api-key", "ann,bob,eve", "--log-excerpts") as running:
        yield running
