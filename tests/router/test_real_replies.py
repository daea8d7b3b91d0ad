"""The replies that the `canitoolcall` package collects, judged by its own checks."""

import sys
from collections import Counter

from tests.router.samples import SAMPLES, load_sample, needs_samples
from warmfleet.router.api.events import join_events
from warmfleet.router.text.tools import Tools

pytestmark = needs_samples

# The template for each model, by the longest start of its name. Llama 4 is not served.
TEMPLATES = {
    "google/gemma-4": "gemma4_v10",
    "meta-llama/Llama-3": "meta-llama-Llama-3.3-70B-Instruct",
    "mistralai/": "mistralai-Ministral-3-14B-Reasoning-2512",
    "mistralai/Devstral": "unsloth-mistral-Devstral-Small-2507",
    "mistralai/Mistral-7B": "mistralai-Mistral-Nemo-Instruct-2407",
    "mistralai/Mistral-Small-3.2": "Mistral-Small-3.2-24B-Instruct-2506",
    "openai/gpt-oss": "gptoss",
    "Qwen/Qwen3-": "qwen3",
    "Qwen/Qwen3-Coder": "qwen3_coder",
    "Qwen/Qwen3.": "qwen3_8",
    "zai-org/GLM-": "glm4_7",
    "zai-org/GLM-4.5": "glm4moe",
}
# docs/benchmarks.md says why.
WRONG = {"gpt-oss/llamacpp-builtin-python-recipient", "mistral/vllm-v11-think-text"}


def parse(model, prompt, fixture, chunks):
    from canitoolcall.results import ParsedToolCall, ParseResult

    parser = model.markup.parser(prompt, Tools(list(fixture.tools)))
    pieces = [piece for chunk in chunks for piece in parser.feed(chunk)]
    answer = join_events(pieces + parser.finish(fixture.truncated))
    calls = tuple(ParsedToolCall(call.name, call.arguments) for call in answer.calls)
    return ParseResult(answer.text, answer.reasoning, calls)


def test_real_replies_parse_right_whole_and_at_any_split(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(SAMPLES)])
    from canitoolcall import checks, fixtures, results

    folder = SAMPLES / "canitoolcall" / "_data" / "fixtures"
    families, verdicts, details = fixtures.load_families(folder), {}, {}
    for fixture in fixtures.load_fixtures([folder]):
        starts = [start for start in TEMPLATES if fixture.reference_model.startswith(start)]
        if not starts:
            continue
        model, family = load_sample(TEMPLATES[max(starts)]), families[fixture.family]
        default = family.reference_for(fixture.reference_model).default_generation_prompt
        prompt, text = fixture.generation_prompt or default, fixture.raw_output
        whole = parse(model, prompt, fixture, [text])
        for at in range(1, len(text), 1 + len(text) // 200):
            assert parse(model, prompt, fixture, [text[:at], text[at:]]) == whole, (fixture.id, at)
        by_letter = {"token": parse(model, prompt, fixture, text)}
        assert by_letter["token"] == whole, fixture.id
        rows = checks.run_checks(fixture, family, results.Observation(whole, by_letter))
        verdicts[fixture.id] = checks.case_status(rows).value
        details[fixture.id] = next((row.detail for row in rows if row.detail), "")
    print(Counter(verdicts.values()))
    wrong = {name for name, verdict in verdicts.items() if verdict not in ("pass", "soft_pass")}
    assert wrong == WRONG, {name: details[name] for name in wrong - WRONG}
    assert len(verdicts) == 325 and len(wrong) <= 0.03 * len(verdicts)
