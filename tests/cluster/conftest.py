import pytest

from tests.cluster.rig import Rig
from tests.harness import RedisServer


@pytest.fixture
def redis_server():
    with RedisServer() as running:
        yield running


@pytest.fixture
async def rig(redis_server):
    rig = Rig(redis_server.url)
    yield rig
    await rig.close()
