import pytest

from tests.store.support import Place


@pytest.fixture
def place(tmp_path):
    with Place(tmp_path) as place:
        yield place


@pytest.fixture
def warnings(caplog):
    """`warnings()` lists what has been logged as a warning, or worse."""
    return lambda: [record.getMessage() for record in caplog.records if record.levelno >= 30]
