import httpx
import openai
import pytest

from tests.router.scripted import Scripted, serve
from warmfleet.router.text.model import ServedModel


@pytest.fixture(scope="session")
def smol(model_folder):
    return ServedModel.load(model_folder, "org/smol")


@pytest.fixture(scope="session")
def smol_site(smol):
    backend = Scripted(smol)
    with serve(backend, smol) as url, httpx.Client(base_url=url, timeout=30) as http:
        yield backend, http, openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


@pytest.fixture
def backend(smol_site):
    """The scripted backend behind `http` and `client`. Each of its streams must end closed."""
    backend = smol_site[0]
    backend.reset()
    yield backend
    assert all(stream.num_closes == 1 for stream in backend.streams)


@pytest.fixture
def http(smol_site, backend):
    return smol_site[1]


@pytest.fixture
def client(smol_site, backend):
    return smol_site[2]
