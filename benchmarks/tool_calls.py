"""Forces a tool call for each BFCL case, checks it, and compares the speed with plain decoding.

Each batch of cases runs three times: to cache its prompts, under the grammar, and with no grammar
for exactly as many tokens. So the two timed runs differ only in the constraint, compiling included.
With `--auto` nothing is forced, and the model's own calls are counted.
"""

import asyncio
import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import jsonschema
import typer
from openai import AsyncOpenAI
from openai.types.chat import ChatCompletion

ONE_CALL = {"tool_choice": "required", "parallel_tool_calls": False}  # As each case expects.
TYPE_NAMES = {"dict": "object", "float": "number", "tuple": "array"}


def to_json_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """BFCL writes Python's names for types, and `any` for none."""
    result = {key: value for key, value in schema.items() if (key, value) != ("type", "any")}
    if "type" in result:
        result["type"] = TYPE_NAMES.get(result["type"], result["type"])
    if "items" in result:
        result["items"] = to_json_schema(result["items"])
    if "properties" in result:
        result["properties"] = {k: to_json_schema(v) for k, v in result["properties"].items()}
    return result


def read_cases(path: Path) -> list[dict[str, Any]]:
    """The `messages` and `tools` of each case."""
    cases = []
    for line in filter(str.strip, path.read_text("utf-8-sig").split("\n")):
        case = json.loads(line)
        functions = [f | {"parameters": to_json_schema(f["parameters"])} for f in case["function"]]
        tools = [{"type": "function", "function": function} for function in functions]
        cases.append({"messages": case["question"][0], "tools": tools})
    return cases


@dataclass
class Tally:
    cases: int = 0
    cases_with_a_finished_call: int = 0
    cases_with_only_valid_calls: int = 0  # At least one, each naming the case's own function.
    cases_cut_by_max_tokens: int = 0
    finished_calls: int = 0
    invalid_calls: int = 0
    output_tokens: int = 0
    constrained_s: float = 0.0
    plain_s: float = 0.0

    def add(self, case: dict[str, Any], reply: ChatCompletion) -> None:
        schemas = {t["function"]["name"]: t["function"]["parameters"] for t in case["tools"]}
        cut = reply.choices[0].finish_reason == "length"
        calls = [
            c.function for c in reply.choices[0].message.tool_calls or [] if c.type == "function"
        ]
        num_invalid = sum(not is_valid(c.arguments, schemas.get(c.name, False)) for c in calls)
        self.cases += 1
        self.cases_with_a_finished_call += bool(calls)
        self.cases_cut_by_max_tokens += cut
        self.finished_calls += len(calls)
        self.cases_with_only_valid_calls += bool(calls) and not num_invalid
        self.invalid_calls += num_invalid
        self.output_tokens += output_tokens(reply)


def is_valid(arguments: str, schema: dict[str, Any] | bool) -> bool:
    try:
        jsonschema.validate(json.loads(arguments), schema)
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def output_tokens(reply: ChatCompletion) -> int:
    assert reply.usage is not None
    return reply.usage.completion_tokens


async def run_batch(
    client: AsyncOpenAI, cases: list[dict[str, Any]], max_tokens: int, compare: bool, tally: Tally
) -> None:
    async def ask(options: list[dict[str, Any]]) -> tuple[list[ChatCompletion], float]:
        start = time.perf_counter()
        requests = [case | more for case, more in zip(cases, options, strict=True)]
        create = client.chat.completions.create
        replies = await asyncio.gather(*(create(model="", temperature=0, **r) for r in requests))
        return replies, time.perf_counter() - start

    await ask([{"max_tokens": 1}] * len(cases))
    replies, seconds = await ask([{"max_tokens": max_tokens, **ONE_CALL}] * len(cases))
    tally.constrained_s += seconds
    for case, reply in zip(cases, replies, strict=True):
        tally.add(case, reply)
    if compare:
        lengths = [output_tokens(reply) for reply in replies]
        plain, seconds = await ask(
            [{"max_tokens": n, "extra_body": {"ignore_eos": True}} for n in lengths]
        )
        assert [output_tokens(reply) for reply in plain] == lengths
        tally.plain_s += seconds


async def run_auto(
    client: AsyncOpenAI, cases: list[dict[str, Any]], max_tokens: int, tally: Tally
) -> None:
    create = client.chat.completions.create
    replies = await asyncio.gather(
        *(create(model="", temperature=0, max_tokens=max_tokens, **case) for case in cases)
    )
    for case, reply in zip(cases, replies, strict=True):
        tally.add(case, reply)


def main(
    data: Annotated[Path, typer.Argument(exists=True, help="BFCL's simple_python cases.")],
    url: str = "http://127.0.0.1:8000",
    api_key: str = "none",
    cases: Annotated[int, typer.Option(min=1, help="How many to run, from the first.")] = 400,
    batch: Annotated[int, typer.Option(min=1, help="How many to send at once.")] = 16,
    max_tokens: int = 128,
    compare: Annotated[bool, typer.Option(help="Also time plain decoding.")] = True,
    auto: Annotated[bool, typer.Option(help="Leave it to the model whether to call.")] = False,
) -> None:
    """Exits with 1 if a forced call is invalid."""
    chosen, tally = read_cases(data)[:cases], Tally()

    async def run() -> None:
        async with AsyncOpenAI(
            base_url=f"{url}/v1", api_key=api_key, max_retries=0, timeout=600
        ) as client:
            # A server's first grammar loads a tokenizer, which is no cost of decoding.
            await client.chat.completions.create(
                model="", messages=chosen[0]["messages"], extra_body={"guided_regex": "a"}
            )
            for start in range(0, len(chosen), batch):
                some = chosen[start : start + batch]
                if auto:
                    await run_auto(client, some, max_tokens, tally)
                else:
                    await run_batch(client, some, max_tokens, compare, tally)

    asyncio.run(run())
    ratio = {"speed_ratio": tally.plain_s / tally.constrained_s} if tally.plain_s else {}
    print(
        json.dumps({key: round(value, 3) for key, value in (vars(tally) | ratio).items()}, indent=2)
    )
    raise typer.Exit(1 if tally.invalid_calls and not auto else 0)


if __name__ == "__main__":
    typer.run(main)
