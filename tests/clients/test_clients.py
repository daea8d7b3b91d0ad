"""Real coding agents and frameworks run a tool loop on a real cluster: `make clients`."""

import json
import os
import shutil
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer

from tests.clients.actor import CUE, TASK
from tests.harness import ROOT, Server
from tests.router.samples import ADDED, FILES, SPECIAL, load_sample
from tests.tiny import save_tiny_model

pytestmark = pytest.mark.skipif(not os.environ.get("WARMFLEET_CLIENTS"), reason="`make clients`")

HERE, CLIENTS = Path(__file__).parent, ROOT / ".venv" / "clients"
MODEL, KEY, CONTEXT = "local", "sk-clients", 40_000
ALIAS = "gpt-5.5"  # Under a name that it knows, Codex sends custom tools and a tool search.
NOTES = {"a.txt": "Buy eggs.", "b.txt": "Ring the dentist."}
ANSWER = "Eggs, and the dentist."
# A template, and what its model writes before and after its reasoning, its words and its answer.
STAGES = {
    "qwen3_6": ("<think>\n", "\n</think>\n\n", "%s\n\n", "%s"),
    "glm4_7": ("<think>", "</think>", "%s", "%s"),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("[THINK]", "[/THINK]", "%s", "%s"),
    "gptoss": (
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        "<|channel|>commentary<|message|>%s<|end|><|start|>assistant",
        "<|channel|>final<|message|>%s",
    ),
}


def codex(model):
    provider = '{name="warmfleet",base_url="%(url)s/v1",env_key="OPENAI_API_KEY"}'
    settings = ["model_provider=warmfleet", f"model_providers.warmfleet={provider}"]
    flags = [word for it in (*settings, f"model_context_window={CONTEXT}") for word in ("-c", it)]
    return [
        CLIENTS / "node_modules/.bin/codex",
        "exec",
        "--skip-git-repo-check",
        "-m",
        model,
        *flags,
    ]


CLAUDE = [CLIENTS / "node_modules/.bin/claude", "-p"]
READ_NOTES = [("read_note", {"path": path, "part": {"kind": "whole"}}) for path in NOTES]
CAT = [("exec_command", {"cmd": f"cat {path}"}) for path in NOTES]
READ = [("Read", {"file_path": path}) for path in NOTES]
PATCH = "*** Begin Patch\n*** Add File: c.txt\n+Done.\n*** End Patch\n"
# A command, and the calls that the model makes, one a turn.
RUNS = {
    "codex": (codex(MODEL), [*CAT, ("goals__get_goal", {})]),
    "codex:search": (
        codex(ALIAS),
        [("tool_search", {"query": "goal"}), ("apply_patch", {"input": PATCH}), *CAT],
    ),
    "claude": (CLAUDE, READ),
    "claude:search": (CLAUDE, [("ToolSearch", {"query": "select:NotebookEdit"}), *READ]),
    **{
        name: ([CLIENTS / "bin/python", HERE / "frameworks.py", name, MODEL], READ_NOTES)
        for name in (
            *("agents_sdk:resent", "agents_sdk:stored"),
            *("pydantic_ai:openai-chat", "pydantic_ai:openai-responses", "pydantic_ai:anthropic"),
            *("langchain:openai", "langchain:openai-responses", "langchain:anthropic"),
        )
    },
    **{
        f"vercel:{name}": (["node", CLIENTS / "vercel.mjs", name, MODEL], READ_NOTES)
        for name in ("openai", "chat", "anthropic")
    },
}


@pytest.fixture(scope="module", params=STAGES)
def stage(request, model_folder, tmp_path_factory):
    """A cluster of two routers whose model has a real template, and SmolLM2's tokens."""
    template, folder = FILES[request.param].read_text(), tmp_path_factory.mktemp("stage")
    tokenizer = Tokenizer.from_file(str(model_folder / "tokenizer.json"))
    tokenizer.add_special_tokens(SPECIAL.findall(template))
    tokenizer.add_tokens([AddedToken(it, normalized=False) for it in ADDED.findall(template)])
    size = {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": CONTEXT}
    save_tiny_model(folder / "model", **size)
    tokenizer.save(str(folder / "model/tokenizer.json"))
    config = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>", "chat_template": template}
    (folder / "model/tokenizer_config.json").write_text(json.dumps(config))
    shutil.copy(HERE / "vercel.mjs", CLIENTS)  # Node finds packages from a script's own folder.
    with Server(
        engine_factory="tests.clients.actor:build_engine",
        model=folder / "model",
        served_model_name=[MODEL, ALIAS],
        device="cpu",
        routers=2,
        api_key=f"{KEY} role=operator",
    ) as server:
        yield request.param, folder, server


def write_lines(template, calls):
    opening, closing, words, answer = STAGES[template]
    form = load_sample(template).markup.tool_format
    replies = [words % CUE + form.write([call]) for call in calls] + [answer % ANSWER]
    return [(opening, f"Thought {turn}.{closing}{it}") for turn, it in enumerate(replies)]


@pytest.mark.parametrize("client", RUNS)
def test_a_tool_loop_finishes_and_each_turn_hits_the_one_before(stage, client, tmp_path):
    (template, folder, server), (command, calls) = stage, RUNS[client]
    (folder / "lines.json").write_text(json.dumps(write_lines(template, calls)))
    (folder / "prompts.jsonl").write_text("")
    server.post("/reset_prefix_cache", {"x-api-key": KEY}).raise_for_status()
    for name, text in NOTES.items():
        (tmp_path / name).write_text(text)
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path),
        "OPENAI_BASE_URL": f"{server.url}/v1",
        "OPENAI_API_KEY": KEY,
        "ANTHROPIC_BASE_URL": server.url + "/v1" * client.startswith("vercel"),
        "ANTHROPIC_API_KEY": KEY,
        "ANTHROPIC_MODEL": MODEL,
        "OPENAI_AGENTS_DISABLE_TRACING": "1",  # It would wait for OpenAI's own servers.
    }
    command = [str(word) % {"url": server.url} for word in (*command, TASK)]
    options = {"capture_output": True, "text": True, "timeout": 120, "stdin": subprocess.DEVNULL}
    done = subprocess.run(command, env=environment, cwd=tmp_path, **options)
    assert done.returncode == 0 and done.stdout.strip().endswith(ANSWER), done.stderr[-3000:]
    prompts = list(map(json.loads, (folder / "prompts.jsonl").read_text().splitlines()))
    assert len(prompts) == len(calls) + 1 and prompts[0]["hit"] == 0
    assert all(text in prompts[-1]["text"] for text in NOTES.values())
    shares = [min(later["hit"] / earlier["size"], 1) for earlier, later in pairwise(prompts)]
    thinks = "kept" if "Thought 0." in prompts[-1]["text"] else "dropped"
    print(
        f"{template} {client}: {prompts[0]['size']} tokens, {min(shares):.1%}, reasoning {thinks}"
    )
    assert min(shares) >= 0.99
