"""The dashboard in a real Chromium, served by the real application."""

import re
import shutil
from functools import partial

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.router import scripted
from tests.router.reporting import Reporting, cluster_stats, worker_stats
from tests.router.scripted import serve
from warmfleet.router.api.tenants import Keyring
from warmfleet.router.backend import Refusal, Sources
from warmfleet.router.counting.stats import UsageReport
from warmfleet.router.text.model import ServedModel

MARKUP = '<img src=x onerror="window.broken=1"><b>bold</b><script>window.broken=1</script> &amp;'
QUICK_POLLS = (
    "{ const set = setTimeout; setTimeout = (f, ms, ...rest) => set(f, ms / 10, ...rest) }"
)
KEYS = "alice tenant=a, bob tenant=b, scraper role=metrics, root role=operator"
PHONE = {"width": 360, "height": 740}


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("no chromium on PATH")
    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="module")
def model(model_folder):
    return ServedModel.load(model_folder, "small")


@pytest.fixture
def backend(model):
    return Reporting(model)


@pytest.fixture
def url(backend, model):
    with serve(backend, model) as url:
        yield url


@pytest.fixture
def page(browser):
    page = browser.new_page()
    page.add_init_script(QUICK_POLLS)
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert not errors


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")
    expect(page.locator("main")).to_be_visible()


def key_limits(key, **limits):
    unset = ("priority", "max_running", "requests_per_minute", "tokens_per_minute")
    return {"key": key, "role": "user", "weight": 1.0, **dict.fromkeys(unset), **limits}


def test_shows_sources_workers_and_advice_and_asks_only_its_own_server(page, url, backend):
    sources = Sources(
        device=400, host=50, peer=50, new=150, evicted=310, elsewhere=10, required=10, stateless=20
    )
    workers = [worker_stats("w1", num_running=3), worker_stats("w2", draining=True)]
    backend.fixed_stats = cluster_stats(sources, workers)
    responses, requested = [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("response", lambda response: responses.append(response.status))
    page.goto(url)
    expect(page.locator("#hit-rate")).to_have_text("50.0%")
    expect(page.locator("#computed tr", has_text="evicted")).to_contain_text("31.0%")
    expect(page.locator("#computed tr", has_text="stateless")).to_contain_text("2.0%")
    expect(page.locator("#advice")).to_contain_text("31% of prompt tokens had been evicted")
    expect(page.locator("#workers tr")).to_contain_text(["25% in use, 60% cached", "w2 draining"])
    share = "bar => bar.querySelector('.evicted').offsetWidth / bar.offsetWidth"
    assert page.locator("#source-bar").evaluate(share) == pytest.approx(0.31, abs=0.005)
    assert all(each.startswith(url) for each in requested)
    assert set(responses) == {200}


def test_each_turn_shows_its_cached_tokens_and_worker_and_moves_the_charts(page, url, backend):
    page.goto(url)
    expect(page.locator("#rate")).to_have_text("0")
    expect(page.locator("#hit-chart polyline")).to_have_count(0)
    for turn, text in enumerate(["Hello", "And then?"]):
        say(page, text)
        receipt = page.locator(".receipt").nth(turn)
        expect(receipt).to_contain_text("worker scripted")
        sources = backend.streams[turn].sources
        expect(receipt).to_contain_text(f"{sources.cached} of {sum(sources)} prompt tokens cached")
    assert sources.cached > len(backend.jobs[0].tokens)  # The answer was sent back too.
    expect(page.locator("#rate")).to_have_text(re.compile("^[1-9]"))
    expect(page.locator("#hit-chart polyline")).to_have_count(1)

    page.get_by_role("button", name="New chat").click()
    say(page, "Hello")
    expect(page.locator(".receipt")).to_have_count(1)
    assert backend.jobs[2].tokens == backend.jobs[0].tokens


def test_markup_stays_text_wherever_it_comes_from(page, url, backend):
    stats = cluster_stats(Sources(new=1), [worker_stats(MARKUP, node=MARKUP)])
    tenants = {"tenants": {MARKUP: stats["totals"]}, "keys": {MARKUP: [key_limits(MARKUP)]}}
    backend.fixed_stats = stats | tenants | {"model": MARKUP, "advice": [MARKUP]}
    backend.say(MARKUP)
    page.goto(url)
    say(page, MARKUP)
    expect(page.locator(".receipt")).to_be_visible()
    backend.submit_refusal = Refusal(429, MARKUP)
    say(page, "Again")
    figures = ["#model", "#advice li", "#workers code", "#tenants td", "#tenants code"]
    for place in [*figures, ".user p", ".assistant p", "#turns .error"]:
        expect(page.locator(place).first).to_have_text(MARKUP)
    assert page.locator("main img, main script, #turns b, #model *").count() == 0
    assert page.evaluate("window.broken") is None


def test_a_failed_turn_says_why_and_is_left_out_of_the_chat(page, url, backend):
    backend.read_refusal, backend.reads_before_refusal = Refusal(503, "No worker is left."), 2
    page.goto(url)
    say(page, "Forgotten")
    expect(page.locator("#turns .error")).to_have_text("No worker is left.")
    backend.read_refusal = None
    say(page, "Hello")
    expect(page.locator(".receipt")).to_be_visible()
    assert "Forgotten" not in backend.model.tokenizer.decode(list(backend.jobs[1].tokens))


def test_asks_for_a_key_until_it_gets_the_right_one(page, backend, model):
    with serve(backend, model, Keyring.parse("sesame")) as url:
        page.goto(url)
        for wrong in ["guess", "ключ"]:
            page.get_by_label("API key").fill(wrong)
            with page.expect_response("**/stats"):
                page.keyboard.press("Enter")
            expect(page.locator("#login-note")).to_have_text("That key was refused.")
            expect(page.locator("main")).to_be_hidden()
        page.get_by_label("API key").fill(" sesame ")
        page.keyboard.press("Enter")
        say(page, "Hello")
        expect(page.locator(".assistant p")).to_have_text("Hello there.")
        expect(page.locator("#login")).to_be_hidden()


def test_says_so_when_the_server_goes_away(page, backend, model):
    with serve(backend, model) as url:
        page.goto(url)
        expect(page.get_by_role("status")).to_have_text("Live")
    expect(page.get_by_role("status")).to_contain_text("No answer")


def test_keeps_its_totals_while_the_router_that_answers_is_cut_off(page, url, backend):
    backend.fixed_stats = cluster_stats(Sources(device=500, new=500), [worker_stats("w1")])
    page.goto(url)
    expect(page.locator("#hit-rate")).to_have_text("50.0%")
    behind = cluster_stats(Sources(device=100, new=300), [worker_stats("w2")])
    backend.fixed_stats = behind | {"ledger_partial": True}
    expect(page.get_by_role("status")).to_have_text("Totals may lag")
    expect(page.locator("#workers tr").last).to_contain_text("w2")
    expect(page.locator("#hit-rate")).to_have_text("50.0%")


def test_figures_are_marked_stale_and_the_chart_has_a_gap_while_the_network_is_cut(page, url):
    page.goto(url)
    expect(page.locator("#rate-chart polyline")).to_have_count(1)
    page.context.set_offline(True)
    expect(page.get_by_role("status")).to_contain_text("the figures are stale, from")
    expect(page.locator("#rate")).to_have_text("\N{EN DASH}")
    expect(page.locator("#figures")).to_have_css("filter", "grayscale(1)")
    page.context.set_offline(False)
    expect(page.locator("#rate-chart polyline")).to_have_count(2)
    expect(page.locator("#figures")).to_have_css("filter", "none")


def test_each_state_of_the_fleet_is_shown_and_a_worker_that_went_keeps_its_row(page, url, backend):
    first, second, draining = worker_stats("w1"), worker_stats("w2"), worker_stats("w3")
    page.goto(url)
    for state, workers, words, color in [
        ("starting", [], "Starting workers", "warn"),
        ("serving", [first, second, draining | {"draining": True}], "Live", "good"),
        ("short", [second], "Short of workers: 1 of 2", "warn"),
        ("down", [], "No workers", "bad"),
    ]:
        fleet = {"state": state, "wanted_workers": 2}
        backend.fixed_stats = cluster_stats(Sources(), workers) | fleet
        expect(page.get_by_role("status")).to_have_text(words)
        expect(page.get_by_role("status")).to_have_class(color)
    expect(page.locator("#workers tr")).to_contain_text(["w1 lost", "w2 lost", "w3 left"])


def test_the_page_says_whose_figures_it_shows_and_a_new_key_finds_nothing_of_the_last(
    page, backend, model
):
    keyring = Keyring.parse(KEYS)
    with serve(backend, model, keyring) as url:
        page.goto(url)
        sign_in(page, "alice")
        expect(page.locator("#whose")).to_contain_text("the tenant a alone")
        expect(page.locator("#fleet")).to_be_hidden()
        say(page, "Secret")
        expect(page.locator(".receipt")).to_be_visible()
        page.get_by_label("Message").fill("Draft")

        keyring.adopt(Keyring.parse(KEYS.partition(",")[2]))
        expect(page.locator("#login-note")).to_have_text("That key was refused.")
        sign_in(page, "bob")
        expect(page.locator("#turns")).to_be_empty()
        expect(page.get_by_label("Message")).to_have_value("")
        say(page, "Hello")
        expect(page.locator(".receipt")).to_be_visible()
        assert "Secret" not in model.tokenizer.decode(list(backend.jobs[1].tokens))

        keyring.adopt(Keyring.parse(KEYS.replace("tenant=b", "tenant=c")))
        expect(page.locator("#whose")).to_contain_text("the tenant c alone")
        expect(page.locator("#turns")).to_be_empty()

        for key, words, has_chat in [("scraper", "metrics key", False), ("root", "all ten", True)]:
            page.get_by_role("button", name="Change key").click()
            sign_in(page, key)
            expect(page.locator("#whose")).to_contain_text(words)
            assert page.locator("#chat").is_visible() == has_chat


def test_the_chat_shows_a_wait_keeps_a_failed_message_and_marks_the_limit(page, url, backend):
    held = []
    page.goto(url)
    page.route("**/chat/completions", lambda route: held.append(route), times=1)
    say(page, "Count")
    while not held:
        page.wait_for_timeout(10)
    expect(page.locator(".assistant")).to_have_text("Waiting for an answer…")
    held[0].abort()
    expect(page.locator("#turns .error")).to_be_visible()
    expect(page.locator(".waiting")).to_have_count(0)
    backend.say(" one" * 300)
    page.get_by_role("button", name="Retry").click()
    expect(page.locator(".cut")).to_contain_text("limit of 256 tokens")
    expect(page.locator(".user")).to_have_text(["Count"])
    expect(page.locator("#turns .error, .retry")).to_have_count(0)
    assert "Count" in backend.model.tokenizer.decode(list(backend.jobs[0].tokens))


def test_a_selection_and_the_focus_outlast_new_figures(page, backend, model):
    backend.fixed_stats = cluster_stats(Sources(device=69, evicted=31), [worker_stats()])
    with serve(backend, model, Keyring.parse(KEYS)) as url:
        page.goto(url)
        sign_in(page, "root")
        expect(page.locator("main")).to_be_focused()
        page.locator("#advice code").first.select_text()
        changed = cluster_stats(Sources(device=60, evicted=40), [worker_stats()], rejected=100)
        backend.fixed_stats = changed
        expect(page.locator("#advice li")).to_contain_text(["turned away", "40% of prompt tokens"])
        assert page.evaluate("getSelection().toString()") == "--cache-tokens"

        page.get_by_label("Message").fill("Hello")
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page.locator(".receipt")).to_be_visible()
        expect(page.get_by_role("button", name="Send")).to_be_focused()


def test_a_thousand_tenants_can_be_paged_ordered_and_searched_on_a_phone(page, url, backend):
    tenants = {f"t{n}": cluster_stats(Sources(new=n), [])["totals"] for n in range(1000)}
    tenants["t7"]["refusals"] = {"429": 1200, "400": 2}
    keys = {"t7": [key_limits("key-7", weight=3.0, max_running=4, tokens_per_minute=50_000)]}
    stats = cluster_stats(Sources(new=1), [worker_stats()], refusals={"401": 5})
    backend.fixed_stats = stats | {"tenants": tenants, "keys": keys}
    page.set_viewport_size(PHONE)
    page.goto(url)
    rows = page.locator("#tenants tr")
    expect(rows).to_have_count(10)
    expect(page.locator("#refusals")).to_contain_text(re.compile("401 . 5"))
    page.get_by_role("button", name="Next").click()
    expect(rows.first).to_contain_text("t989")
    page.get_by_label("Order").select_option("refusals")
    expect(rows.first).to_contain_text(re.compile("^t7.*400 . 2429 . 1,200"))
    expect(rows.first).to_contain_text("key-7: 4 running, 50,000 tokens/min")
    page.get_by_label("Find a tenant").fill("T512")
    expect(rows).to_contain_text(["t512"])
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


class OneRow:
    """Accounts whose one row tells what they were asked for."""

    def count_refusal(self, tenant, status):
        pass

    async def usage(self, tenant, first, last):
        counts = dict.fromkeys(("requests", "prompt_tokens", "cached_tokens", "output_tokens"), 1)

        async def days():
            yield [{"day": first, "model": "small", "tenant": tenant, **counts}]

        return UsageReport(days(), is_stale=False)


def test_downloads_the_usage_of_its_key_or_says_why_not(page, backend, model, monkeypatch):
    build = partial(scripted.build_app, accounts=OneRow())
    monkeypatch.setattr(scripted, "build_app", lambda *parts, **_: build(*parts[:3]))
    with serve(backend, model, Keyring.parse(KEYS)) as url:
        page.goto(url)
        sign_in(page, "bob")
        page.locator("[name=from]").fill("2026-03-02")
        with page.expect_download() as download:
            page.get_by_role("button", name="Download CSV").click()
        assert "2026-03-02,small,b,1,1,1,1" in download.value.path().read_text()
        page.locator("[name=to]").fill("2026-03-01")
        page.get_by_role("button", name="Download CSV").click()
        expect(page.locator("#usage-note")).to_contain_text("is after")


def test_the_reference_fits_a_phone(page, url):
    page.set_viewport_size(PHONE)
    page.goto(f"{url}/docs")
    expect(page.locator("meta[name=viewport]")).to_have_count(1)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def test_the_share_of_accepted_drafts_is_shown_once_there_are_any(page, url, backend):
    backend.fixed_stats = cluster_stats(Sources(device=50, new=50), [worker_stats()])
    page.goto(url)
    expect(page.locator("#hit-rate")).to_have_text("50.0%")
    expect(page.locator("#draft-note")).to_be_empty()
    backend.fixed_stats["totals"] |= {"draft_tokens": 2000, "accepted_tokens": 1500}
    expect(page.locator("#draft-note")).to_contain_text("75.0% of 2,000 guessed tokens")
