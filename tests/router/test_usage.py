"""GET /usage and `warmfleet usage`, against the real application and a ledger of fixed rows."""

import csv
import io
import json

import httpx
import pytest
from typer.testing import CliRunner

from tests.router.scripted import Scripted, serve
from warmfleet.cluster import cli
from warmfleet.router.api import usage
from warmfleet.router.api.tenants import Keyring
from warmfleet.router.backend import Refusal
from warmfleet.router.counting.stats import UsageReport

KEYS = "a tenant=acme, z tenant=zeta, boss role=operator, scraper role=metrics"


def row(day, tenant, model="m"):
    counts = {"requests": 2, "prompt_tokens": 3000, "cached_tokens": 1000, "output_tokens": 7}
    return {"day": day, "model": model, "tenant": tenant, **counts}


ROWS = [row(day, name) for day in (None, "2026-01-31", "2026-02-01") for name in ("acme", "zeta")]


class Books:
    def __init__(self):
        self.rows, self.is_stale, self.fails_after = ROWS, False, None

    def count_refusal(self, tenant, status):
        pass

    async def usage(self, tenant, first, last):
        async def days():
            yield []
            for number, day in enumerate(dict.fromkeys(it["day"] for it in self.rows)):
                if number == self.fails_after:
                    raise Refusal(503, "Redis has gone.")
                if (first or "") <= (day or "") <= (last or "9"):
                    yield [
                        r for r in self.rows if r["day"] == day and tenant in (None, r["tenant"])
                    ]

        return UsageReport(days(), self.is_stale)


@pytest.fixture(scope="module")
def site(smol):
    books = Books()
    with (
        serve(Scripted(smol), smol, Keyring.parse(KEYS), accounts=books) as url,
        httpx.Client(base_url=url) as http,
    ):
        yield books, http


@pytest.fixture
def books(site):
    site[0].__init__()
    return site[0]


@pytest.fixture
def get(site, books):
    return lambda query="", key="boss": site[1].get(f"/usage?{query}", headers={"x-api-key": key})


@pytest.fixture
def run(site, books):
    def run(*flags, key="boss"):
        environment = {"WARMFLEET_API_KEY": key, "OPENAI_API_KEY": "boss"}
        return CliRunner().invoke(
            cli.app, ["usage", str(site[1].base_url), *flags], env=environment
        )

    return run


@pytest.mark.parametrize(
    ("query", "key", "rows"),
    [
        ("", "boss", ROWS),
        ("", "a", ROWS[::2]),
        ("tenant=acme", "a", ROWS[::2]),
        ("tenant=zeta&format=json", "boss", ROWS[1::2]),
        ("from=2026-01-31&to=2026-01-31", "boss", ROWS[2:4]),
        ("to=2026-01-31", "z", ROWS[1:4:2]),
        ("from=2027-01-01", "boss", []),
    ],
)
def test_a_key_gets_the_rows_that_it_asks_for_and_may_see(get, query, key, rows):
    assert get(query, key).json() == rows


@pytest.mark.parametrize(
    ("query", "key", "status", "words"),
    [
        ("", "", 401, "API key"),
        ("", "scraper", 403, "role="),
        ("tenant=zeta", "a", 403, "role=operator"),
        *[
            (f"to={day}", "a", 400, "`to` must be a day")
            for day in ("2026-02-30", "2026-1-1", "20260101", "2026-W01-1", "%ff", "2026-01-01%0a")
        ],
        ("from=2026-02-01&to=2026-01-31", "a", 400, "is after"),
        ("form=2026-02-01", "a", 400, "no parameter `form`"),
        ("tenant=acme&tenant=zeta", "a", 400, "exactly one value"),
        ("from=", "a", 400, "exactly one value"),
        ("format=xml", "a", 400, "json or csv"),
    ],
)
def test_a_bad_question_is_refused_with_its_cause(get, query, key, status, words):
    response = get(query, key)
    assert response.status_code == status and words in response.json()["error"]["message"]


def test_a_back_end_with_no_accounts_is_named(http):
    response = http.get("/usage")
    assert response.status_code == 501 and "keeps no accounts" in response.text


def test_csv_has_the_same_rows_and_a_header_even_with_none(get):
    lines = list(csv.DictReader(io.StringIO(get("format=csv").content.decode("utf-8-sig"))))
    assert lines == [{name: str(value or "") for name, value in it.items()} for it in ROWS]
    header = b"day,model,tenant,requests,prompt_tokens,cached_tokens,output_tokens\r\n"
    assert get("format=csv&from=2027-01-01").content == b"\xef\xbb\xbf" + header


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        *[(name, f"'{name}") for name in ("=1+1", "+1", "-1", "@SUM(A1)", " =1", "\uff1d1")],
        ("\t=1", "'\t'=1"),
        ('a;=1;"=2', "a;'=1;'\"=2"),
        *[(name, name) for name in ("org/a-b", 'a,"b"\nc', "模型")],
    ],
)
def test_a_name_stays_text_in_a_spreadsheet(get, books, name, cell):
    books.rows = [row("2026-01-01", name, name)]
    _, line = csv.reader(io.StringIO(get("format=csv").content.decode("utf-8-sig")))
    assert line[:4] == ["2026-01-01", cell, cell, "2"]
    assert get().json() == books.rows


@pytest.mark.parametrize("form", usage.FORMATS)
async def test_a_large_day_is_worded_in_small_parts(books, form):
    books.rows = [row("2026-01-01", f"t{number}") for number in range(3 * usage.ROWS_A_PART + 1)]
    days = (await books.usage(None, None, None)).days
    parts = [part async for part in usage.FORMATS[form][0](usage._in_parts(days))]
    assert [part.count(b"2026") for part in parts] == [usage.ROWS_A_PART] * 3 + [1, 0]


@pytest.mark.parametrize("form", usage.FORMATS)
def test_a_failure_never_looks_like_a_whole_bill(site, get, run, books, form):
    books.fails_after = 0
    assert get(f"format={form}").status_code == 503
    books.fails_after, got = 2, b""
    with (
        pytest.raises(httpx.RemoteProtocolError),
        site[1].stream("GET", f"/usage?format={form}", headers={"x-api-key": "a"}) as response,
    ):
        for part in response.iter_bytes():
            got += part
    assert got.endswith({"json": b"7}", "csv": b"rows are missing\r\n"}[form])
    result = run("--format", form)
    assert (result.exit_code, result.stdout) == (1, "") and "was cut off" in result.stderr


def test_stale_figures_are_marked(get, run, books):
    assert (get().headers["x-warmfleet-ledger-stale"], run().stderr) == ("false", "")
    books.is_stale = True
    assert get().headers["x-warmfleet-ledger-stale"] == "true" and "too low" in run().stderr


def test_the_command_prints_a_table_or_the_servers_own_bytes(get, run, books):
    assert json.loads(run("--format", "json", "--from", "2026-02-01").stdout) == ROWS[4:]
    assert run("--format", "csv").stdout_bytes == get("format=csv").content
    books.rows = [row(None, "acme", "a\x1b[2J{0}"), *ROWS[2:]]
    assert run("--tenant", "acme", "--to", "2026-01-31").stdout.splitlines() == [
        "Day         Model     Tenant  Requests  Prompt tokens  Cached tokens  Output tokens",
        "undated     a [2J{0}  acme           2          3,000          1,000              7",
        "2026-01-31  m         acme           2          3,000          1,000              7",
        "Total                                4          6,000          2,000             14",
    ]


def test_the_command_takes_its_key_from_the_flag_or_else_from_its_own_variable(run):
    assert "zeta" in run().stdout and "zeta" not in run("--api-key", "a").stdout
    for refused in run(key=None), run("--api-key", ""):
        assert refused.exit_code == 1 and "WARMFLEET_API_KEY" in refused.stderr
    assert "`from` must be a day" in run("--from", "May&tenant=zeta").stderr
