"""The dashboard in a real Chromium, served by the real application."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.router.reporting import Reporting, cluster_stats, worker_stats
from tests.router.scripted import serve
from warmfleet.router.api.tenants import Keyring
from warmfleet.router.backend import Refusal, Sources
from warmfleet.router.text.model import ServedModel

MARKUP = '<img src=x onerror="window.broken=1"><b>bold</b><script>window.broken=1</script> &amp;'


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
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert not errors


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()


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
    # Measured in one call, since each refresh replaces the bar's parts.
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
    backend.fixed_stats = stats | {"model": MARKUP, "advice": [MARKUP]}
    backend.say(MARKUP)
    page.goto(url)
    say(page, MARKUP)
    expect(page.locator(".receipt")).to_be_visible()
    backend.submit_refusal = Refusal(429, MARKUP)
    say(page, "Again")
    for place in ["#model", "#advice li", "#workers code", ".user p", ".assistant p", ".error"]:
        expect(page.locator(place).first).to_have_text(MARKUP)
    assert page.locator("main img, main script, #turns b, #model *").count() == 0
    assert page.evaluate("window.broken") is None


def test_a_failed_turn_says_why_and_is_left_out_of_the_chat(page, url, backend):
    backend.read_refusal, backend.reads_before_refusal = Refusal(503, "No worker is left."), 2
    page.goto(url)
    say(page, "Forgotten")
    expect(page.locator(".error")).to_have_text("No worker is left.")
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
    expect(page.locator("#workers tr")).to_contain_text(["w2"])
    expect(page.locator("#hit-rate")).to_have_text("50.0%")
