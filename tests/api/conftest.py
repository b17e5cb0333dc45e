import anthropic
import openai
import pytest

from tests.support.server import serve


@pytest.fixture(scope="package")
def server(tiny_model):
    with serve(tiny_model("hybrid"), "--alias", "tiny") as running:
        yield running


@pytest.fixture
def openai_client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture
def anthropic_client(server):
    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as client:
        yield client
