import httpx
import pytest

from tests.router.scripted import Scripted, serve
from warmfleet.router.api.app import ROUTES
from warmfleet.router.api.tenants import Keyring

KEYS = """\ufeff# Our keys, one a line.\r
sk-bare\r
\r
sk-ann1 tenant=ann, sk-ann2 tenant=ann   # Two keys of one tenant.
sk-bob tenant=bob namespace=team
sk-cat tenant=cat namespace=team
sk-prom role=metrics
sk-root role=operator
"""


@pytest.fixture(scope="module")
def guarded(smol):
    with (
        serve(Scripted(smol), smol, Keyring.parse(KEYS)) as url,
        httpx.Client(base_url=url) as http,
    ):
        yield http


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def test_a_bare_key_is_a_user_whose_names_are_stable_and_hide_the_key():
    caller = Keyring.parse(KEYS).identify(b"sk-bare")
    assert caller == Keyring.parse("other,sk-bare").identify(b"sk-bare")
    assert caller.role == "user"
    assert "bare" not in repr(caller)


def test_only_a_keyring_with_no_keys_is_open():
    assert Keyring.parse(" \n").identify(b"").role == "operator"
    assert not any(map(Keyring.parse("key").identify, [b"", b"ke", b"keys", b"\xff"]))


def test_a_key_has_its_own_limits_and_its_tenants_weight():
    keyring = Keyring.parse(
        "a tenant=t max_running=4 requests_per_minute=60 tokens_per_minute=100_000 priority=-2\n"
        "b tenant=t weight=2.5,7c weight=.5,d"
    )
    a, b, c, d = (keyring.identify(key) for key in (b"a", b"b", b"7c", b"d"))
    assert (a.max_running, a.requests_per_minute, a.tokens_per_minute) == (4, 60, 100_000)
    assert (a.priority, b.priority, b.max_running) == (-2, None, None)
    assert [caller.weight for caller in (a, b, c, d)] == [2.5, 2.5, 0.5, 1]
    assert len({caller.key_id for caller in keyring.callers}) == 4


@pytest.mark.parametrize(
    "text",
    [
        "secret role=secret",
        "one secret",
        "secret tenant=",
        'secret tenant=a"b',
        "secret,role=operator",
        "secret role=user role=operator",
        "secret, secret role=operator",
        "secret tenant=secret",
        "secret\u200b",
        "secret tokens_per_minute=100,000",
        "secret weight=1,5 tenant=a",
        "secret weight=0",
        "secret weight=0.00",
        "secret weight=1001",
        "secret weight=nan",
        "secret max_running=0",
        "secret max_running=-1",
        "secret requests_per_minute=1.5",
        "secret tokens_per_minute=1M",
        "secret priority=secret",
        "secret max_running = 4",
        "secret,weight=2",
        "secret tenant=a weight=2, other tenant=a weight=3",
    ],
)
def test_a_bad_entry_is_refused_without_quoting_it(text):
    with pytest.raises(ValueError, match="API keys") as raised:
        Keyring.parse(text)
    assert "secret" not in str(raised.value)


def test_only_health_and_static_pages_are_open(guarded):
    for route in ROUTES:
        for headers in ({}, bearer("sk-wrong"), {"x-api-key": "sk-"}):
            response = guarded.request(route.method, route.path, headers=headers)
            is_open = route.path in ("/health", "/ping", "/version")
            assert response.status_code == (200 if is_open else 401)
            assert "sk-" not in response.text
    assert [guarded.get(path).status_code for path in ("/", "/docs", "/openapi.json")] == [200] * 3


@pytest.mark.parametrize(
    ("key", "statuses"),
    [("sk-bare", [200, 403, 403]), ("sk-prom", [403, 200, 403]), ("sk-root", [200, 200, 200])],
)
@pytest.mark.parametrize("header", [bearer, lambda key: {"x-api-key": key}])
def test_a_role_decides_what_a_key_may_do(guarded, key, statuses, header):
    responses = [
        guarded.post("/v1/completions", json={"prompt": "a"}, headers=header(key)),
        guarded.get("/metrics", headers=header(key)),
        guarded.post("/reset_prefix_cache", headers=header(key)),
    ]
    assert [response.status_code for response in responses] == statuses


def test_keys_share_a_cache_only_on_purpose_and_see_only_their_own_totals(guarded):
    def cached(key):
        response = guarded.post("/v1/completions", json={"prompt": [7, 8, 9]}, headers=bearer(key))
        return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    def tenants(key):
        return set(guarded.get("/stats", headers=bearer(key)).json()["tenants"])

    assert list(map(cached, ["sk-ann1", "sk-ann1", "sk-ann2", "sk-bob", "sk-cat"])) == [
        0,
        2,
        0,
        0,
        2,
    ]
    assert tenants("sk-ann2") == {"ann"}
    assert tenants("sk-prom") == set()
    assert tenants("sk-root") >= {"ann", "bob", "cat"}
