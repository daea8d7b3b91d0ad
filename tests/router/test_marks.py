"""Real templates' marks, and what a model with states hits with them beside one that needs none."""

from functools import partial

import pytest

from tests.router.samples import FILES, FORMAT_OF, load_sample, needs_samples, prompt_of
from tests.router.tool_models import SPECS
from tests.worker.invariants import common_length
from tests.worker.toy import Client
from warmfleet.router.api.prompts import encode_chat
from warmfleet.router.api.query import Chat, MarkedText
from warmfleet.router.text.tools import Tools
from warmfleet.worker.step import STATELESS, Drawn, StateShape

pytestmark = needs_samples

QWEN = [name for name in FILES if name.lower().startswith(("qwen3.5", "qwen3_5"))]
CALL = "<tool_call>\n<function=get_time>\n</function>\n</tool_call>"


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


class Worker(Client):
    """An engine whose model says what it is told to."""

    def __init__(self, shape, is_full):
        super().__init__(1200, state_shape=shape, eviction="lru")
        self.runner._draw = lambda draw, position, _: Drawn(
            self._reply[position - draw.num_prompt_tokens]
        )
        if is_full:
            self.fill()

    def ask(self, tokens, marks, reply):
        self._reply = reply
        answer = self.submit(tokens, len(reply), marks=marks)
        self.drain()
        return answer.cached


class Conversation:
    """Sends each turn to a model with states and to one without, and compares their hits."""

    def __init__(self, name, is_full, tools=None, **variables):
        self.model, self.messages = load_sample(name), [said("system", "You are terse. " * 9)]
        self._prompt = partial(prompt_of, self.model, self.messages, tools, **variables)
        self._workers = [Worker(it, is_full) for it in (STATELESS, StateShape(recurrent_blocks=20))]

    def turn(self, message, text, is_call=False):
        """Return the hit with no state, and the length of the prompt with its reply."""
        self.messages.append(message)
        prompt, reply = self._prompt(), said("assistant", text)
        written = f"{text}\n\n{CALL}" if is_call else text
        if prompt.tail.endswith("<think>\n"):
            written, reply["reasoning_content"] = (
                f"Let me see.\n</think>\n\n{written}",
                "Let me see.",
            )
        if is_call:
            call = {"name": "get_time", "arguments": "{}"}
            reply["tool_calls"] = [{"id": "1", "type": "function", "function": call}]
        tokens = self.model.encoder.encode(f"{written}<|im_end|>", 1000, False)
        plain, stateful = (it.ask(prompt.tokens, prompt.marks, tokens) for it in self._workers)
        assert 0 <= plain - stateful <= 8
        self.messages.append(reply)
        return plain, len(prompt.tokens) + len(tokens) - 1


each_qwen = pytest.mark.parametrize("name", QWEN)
full_or_not = pytest.mark.parametrize("is_full", [False, True], ids=["room", "full"])


@each_qwen
@full_or_not
@pytest.mark.parametrize("thinks", [True, False])
def test_a_chat_hits_as_much_as_with_no_state(name, is_full, thinks):
    chat = Conversation(name, is_full, enable_thinking=thinks)
    questions = ["Hello", "Tell me more about rivers, please.", "ok", "And user stories?"]
    hits = [
        chat.turn(said("user", it), f"About {it}: there is much to say.")[0] for it in questions
    ]
    assert hits[0] == 0 and 135 < hits[1] < hits[2] < hits[3]


@each_qwen
@full_or_not
def test_a_tool_loop_hits_its_answers_and_the_next_question_hits_the_one_before(name, is_full):
    chat = Conversation(name, is_full, Tools(SPECS), enable_thinking=True)
    for question in ("What time is it?", "And now?"):
        _, length = chat.turn(said("user", question), "I will look.", is_call=True)
        for number in range(4):
            result = said("tool", f'{{"time": "12:0{number}"}}', tool_call_id="1")
            hit, longer = chat.turn(result, "Once more.", is_call=number < 3)
            assert hit == length
            length = longer


@each_qwen
@full_or_not
@pytest.mark.parametrize("length", [1, 7, 16, 333, 2000])
def test_a_system_prompt_of_any_length_hits_from_its_second_request(name, is_full, length):
    model, worker = load_sample(name), Worker(StateShape(recurrent_blocks=20), is_full)
    system = said("system", ("abcdefghij" * 200)[:length])
    prompts = [prompt_of(model, [system, said("user", it)]) for it in ("One?", "Two?", "3")]
    hits = [worker.ask(prompt.tokens, prompt.marks, [0]) for prompt in prompts]
    shared = common_length(prompts[0].tokens, prompts[1].tokens)
    assert shared > length and hits == [0, shared, shared]


@pytest.mark.parametrize("name", FORMAT_OF)
@pytest.mark.parametrize("tools", [None, Tools(SPECS)], ids=["plain", "tools"])
def test_every_template_is_marked_where_other_chats_and_the_next_turn_part_from_it(name, tools):
    model, system = load_sample(name), said("system", "You are terse.")
    first, other = ([system, said("user", it)] for it in ("time", "Why?"))
    later = [*first, said("assistant", "Noon."), said("user", "Thanks")]
    prompt = prompt_of(model, first, tools)
    for messages, mark in (other, prompt.marks[0]), (later, prompt.marks[-1]):
        shared = common_length(prompt.tokens[:-1], prompt_of(model, messages, tools).tokens)
        moves_tools = tools and messages is later and FORMAT_OF[name] == "mistral"
        assert mark == shared or (moves_tools and mark > shared)


@each_qwen
def test_a_breakpoint_within_a_message_is_marked(name):
    model, document = load_sample(name), "The river is long. " * 30
    chats = [Chat([said("user", f"{document}\n{it}")], None, {}) for it in ("How long?", "Why?")]
    one, other = (encode_chat(model, it, 10**6, None, [MarkedText(0, document)]) for it in chats)
    assert 0 <= common_length(one.tokens, other.tokens) - one.marks[-2] <= 2
    assert one.marks[-2] == other.marks[-2]
