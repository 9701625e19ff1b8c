import pytest

from tests.http.support import HandBackend, assert_no_errors


@pytest.fixture
async def start(start):
    """No traffic, however odd, may surprise the proxy."""
    proxies = []

    async def watched(**fields):
        fields.setdefault("unmatched", "pass")  # so that UNGUARDED streams, even with a key
        proxies.append(await start(**fields))
        return proxies[-1]

    yield watched
    for proxy in proxies:
        assert_no_errors(proxy)


@pytest.fixture
async def by_hand():
    async with HandBackend() as backend:
        yield backend
