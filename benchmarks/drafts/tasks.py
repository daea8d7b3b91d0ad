"""The requests. The files to edit are functions of the installed Python's own library."""

import ast
import json
import os
import sysconfig
from pathlib import Path
from typing import Any

Body = dict[str, Any]

# A function, and one of its variables with a new name for it
RENAMES = [
    ("colorsys:rgb_to_hsv", "maxc", "brightest"),
    ("heapq:_siftdown", "newitem", "entry"),
    ("fnmatch:filter", "result", "matches"),
    ("statistics:median", "data", "values"),
    ("posixpath:join", "sep", "slash"),
    ("genericpath:commonprefix", "s1", "lowest"),
    ("shutil:copyfileobj", "buf", "chunk"),
    ("textwrap:shorten", "width", "limit"),
    ("colorsys:hsv_to_rgb", "f", "fraction"),
    ("base64:encodebytes", "pieces", "lines"),
    ("filecmp:_do_cmp", "bufsize", "size"),
    ("linecache:getlines", "filename", "path"),
    ("glob:escape", "drive", "volume"),
    ("posixpath:split", "head", "folder"),
    ("calendar:timegm", "days", "num_days"),
    ("copy:_keep_alive", "memo", "seen"),
]
WRITE_FILE = {
    "type": "function",
    "function": {
        "name": "write_file",
        "description": "Write a file to disk.",
        "parameters": {
            "type": "object",
            "properties": {
                "path": {"type": "string", "description": "The file's path."},
                "content": {"type": "string", "description": "The whole text of the file."},
            },
            "required": ["path", "content"],
        },
    },
}


def edits() -> list[Body]:
    return [_chat(f"{task} Reply with the whole new file.") for task in _renames()]


def tool_calls() -> list[Body]:
    tools = {"tools": [WRITE_FILE], "tool_choice": "required", "parallel_tool_calls": False}
    asks = [f"{task} Call write_file with the whole new file." for task in _renames()]
    return [_chat(ask) | tools for ask in asks]


def mt_bench() -> list[Body]:
    """The first turn of every fifth question, or two of each category. Empty without the data."""
    path = Path(os.environ.get("WARMFLEET_DATA", "")) / "mt_bench_question.jsonl"
    lines = path.read_text().splitlines()[::5] if path.exists() else []
    return [_chat(json.loads(line)["turns"][0]) for line in lines]


def _renames() -> list[str]:
    return [
        f"This is util.py:\n\n```python\n{_source(function)}\n```\n\n"
        f"Rename the variable `{old}` to `{new}`, and change nothing else."
        for function, old, new in RENAMES
    ]


def _source(function: str) -> str | None:
    module, name = function.split(":")
    text = (Path(sysconfig.get_path("stdlib")) / f"{module}.py").read_text()
    [node] = [it for it in ast.parse(text).body if getattr(it, "name", None) == name]
    return ast.get_source_segment(text, node)


def _chat(text: str) -> Body:
    return {"messages": [{"role": "user", "content": text}]}
