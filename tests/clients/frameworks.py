"""An agent in each Python framework, as its users write one: `frameworks.py NAME MODEL TASK`.

The base URL and the key come from the environment.
"""

import asyncio
import sys
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field


class Whole(BaseModel):
    kind: Literal["whole"] = "whole"


class Head(BaseModel):
    kind: Literal["head"] = "head"
    lines: int


def read_note(path: str, part: Annotated[Whole | Head, Field(discriminator="kind")]) -> str:
    """Read a note."""
    return "".join(Path(path).read_text().splitlines(True)[: getattr(part, "lines", None)])


def agents_sdk(model, task, variant):
    from agents import Agent, Runner, function_tool

    agent = Agent("clerk", instructions="Be brief.", model=model, tools=[function_tool(read_note)])

    async def run():
        stored = variant == "stored"
        result = Runner.run_streamed(agent, task, auto_previous_response_id=stored)
        async for _ in result.stream_events():
            pass
        return result.final_output

    return asyncio.run(run())


def pydantic_ai(model, task, variant):
    from pydantic_ai import Agent

    return (
        Agent(f"{variant}:{model}", instructions="Be brief.", tools=[read_note])
        .run_sync(task)
        .output
    )


def langchain(model, task, variant):
    from langchain.agents import create_agent
    from langchain.chat_models import init_chat_model

    provider, _, route = variant.partition("-")
    options = {"use_responses_api": True} if route else {}
    chat = init_chat_model(model, model_provider=provider, streaming=True, **options)
    agent = create_agent(chat, [read_note], system_prompt="Be brief.")
    return agent.invoke({"messages": [{"role": "user", "content": task}]})["messages"][-1].text


if __name__ == "__main__":
    name, _, variant = sys.argv[1].partition(":")
    print(globals()[name](sys.argv[2], sys.argv[3], variant))
