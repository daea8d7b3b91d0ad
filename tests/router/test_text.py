import json
import shutil
import subprocess
import sys
from functools import cache
from random import Random

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from tokenizers.processors import TemplateProcessing

from warmfleet.router.api.choice import ChoiceDecoder
from warmfleet.router.api.events import join_events
from warmfleet.router.api.prompts import Prompt, encode_chat
from warmfleet.router.api.query import Chat, Options
from warmfleet.router.backend import Refusal
from warmfleet.router.text import windows
from warmfleet.router.text.decoder import StopMatcher, Vocabulary
from warmfleet.router.text.encoder import Encoder, TooLong
from warmfleet.router.text.markup import ReplyParser
from warmfleet.router.text.model import ServedModel
from warmfleet.worker.protocol import Output, Score

HELLO = [{"role": "user", "content": "Hello"}]
QUICK = settings(max_examples=150, deadline=None, database=None)


def texts(*words):
    parts = st.sampled_from([*words, " ", "  ", "\n", "a", "b", "ab", "1", "é", "\u0301", "😀"])
    return st.lists(parts | st.text(max_size=3), max_size=14).map("".join)


@cache
def sentencepiece(style, added=("<s>", "</s>")):
    """A tiny tokenizer with byte fallback, in the old or the new way of marking a word's start."""
    merges = [("▁", "a"), ("a", "b"), ("▁a", "b"), ("▁", "▁")]
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", *map("".join, merges)]
    vocab = {name: token for token, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    if style == "old":
        steps = [normalizers.NFC(), normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(list(added))
    return tokenizer


def generate(vocabulary, tokens, starts_text=True, **options):
    choice = ChoiceDecoder(vocabulary, Options(**options), ReplyParser(), starts_text)
    events = []
    for count, token in enumerate(tokens, 1):
        if not choice.finished:
            finish = "length" if count == len(tokens) else None
            events += choice.feed(Output(0, 0, token, finish, Score(-1.0)))
    return join_events(events)


@QUICK
@given(texts("<|im_start|>", "<|im_end|>", "<|im_", "end|>", "<", "<|endoftext|>"))
def test_remembered_pieces_equal_tokenizing_whole(smol, text):
    whole = smol.tokenizer.encode(text, add_special_tokens=False)
    for _ in range(2):
        assert smol.encoder.encode_chat(text, 1000, "scope").tokens == whole


@settings(QUICK, max_examples=400)
@given(
    text=texts("<s>", "</s>", "<s>", "</s>", "<s", "s>", "x"),
    style=st.sampled_from(["old", "new"]),
    flags=st.sets(st.sampled_from(["lstrip", "rstrip", "single_word", "normalized"]), max_size=1),
    rival=st.sampled_from(["<pad>", "x<s", "<s>x", "a<s>", "s>x", "x"]),
)
def test_cuts_change_nothing_whatever_the_added_tokens(text, style, flags, rival):
    odd = {"normalized": False} | dict.fromkeys(flags, True)
    added = (
        AddedToken("<s>", normalized=False),
        AddedToken("</s>", **odd),
        AddedToken(rival, **odd),
    )
    tokenizer = sentencepiece.__wrapped__(style, added)
    encoded = Encoder(tokenizer, ["<s>", "</s>"]).encode_chat(text, 1000, "scope")
    assert encoded.tokens == tokenizer.encode(text, add_special_tokens=False).ids


class Counting:
    """A tokenizer that counts the characters it is given."""

    def __init__(self, tokenizer):
        self.get_added_tokens_decoder = tokenizer.get_added_tokens_decoder
        self.tokenizer = tokenizer
        self.num_chars = 0

    def encode_batch_fast(self, batch, **options):
        self.num_chars += len(batch[0])
        return self.tokenizer.encode_batch_fast(batch, **options)

    def cost(self, encoder, text, scope):
        self.num_chars = 0
        encoder.encode_chat(text, 10_000, scope)
        return self.num_chars


def test_only_a_new_turn_is_tokenized_and_only_within_one_scope():
    counting = Counting(sentencepiece("new"))
    encoder = Encoder(counting, ["<s>"])
    assert counting.cost(encoder, "<s>one<s>two", "a") == 12
    assert counting.cost(encoder, "<s>one<s>two<s>six", "a") == 6
    assert counting.cost(encoder, "<s>one<s>two", "b") == 12
    assert [counting.cost(encoder, "<s>one", None) for _ in range(2)] == [6, 6]


def test_the_memory_of_pieces_is_bounded_and_keeps_the_recent():
    counting = Counting(sentencepiece("new"))
    encoder = Encoder(counting, ["<s>"], memory_bytes=5000)
    for turn in range(100):
        counting.cost(encoder, f"<s>system<s>{turn}", "a")
    assert counting.cost(encoder, "<s>system<s>99", "a") == 0
    assert counting.cost(encoder, "<s>system<s>0", "a") == 4


@pytest.mark.parametrize("unit", ["ab ", "<s>"])
def test_a_huge_text_is_refused_before_most_of_it_is_read(unit):
    counting = Counting(sentencepiece("new"))
    with pytest.raises(TooLong):
        Encoder(counting, ["<s>"]).encode_chat(unit * 2_000_000, 1000, "a")
    assert counting.num_chars < 40_000


@pytest.mark.parametrize("style", ["smol", "old", "new"])
def test_a_long_text_in_windows_equals_tokenizing_it_whole(smol, monkeypatch, style):
    monkeypatch.setattr(windows, "WINDOW_CHARS", 9000)
    tokenizer = (
        smol.tokenizer.backend_tokenizer if style == "smol" else sentencepiece.__wrapped__(style)
    )
    if style != "smol":
        ends = [(it, tokenizer.token_to_id(it)) for it in ("<s>", "</s>")]
        tokenizer.post_processor = TemplateProcessing("<s> $A </s>", special_tokens=ends)
    words = [
        " ",
        "  ",
        "\n",
        "a",
        "b",
        " the",
        "1",
        "é",
        "e\u0301",
        "😀",
        "港",
        "</s>",
        "<|im_end|>",
    ]
    mixed = "".join(Random(0).choices(words, k=12_000))
    for text in (mixed, "x" + " " * 28_000, "ab" * 14_000, "😀" * 9_100):
        assert windows.tokenize_long(tokenizer, text, True) == tokenizer.encode(text).ids


def test_a_text_with_no_seam_is_tokenized_whole():
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, "?"))
    assert windows.tokenize_long(tokenizer, "a" * 300_000, False) is None
    assert Encoder(tokenizer, []).encode("a" * 300_000, 10**6, False) == [0]


def test_every_token_decodes_as_transformers_decodes_it(smol):
    tokens = [[token] for token in range(smol.vocab_size)]
    expected = smol.tokenizer.backend_tokenizer.decode_batch(tokens, skip_special_tokens=False)
    assert [smol.vocabulary.decode(token) for token in tokens] == expected


@QUICK
@given(texts("<s>", "漢字"), st.sampled_from(["old", "new", "bytes"]))
def test_streamed_text_equals_decoding_whole(smol, text, style):
    tokenizer = smol.tokenizer.backend_tokenizer if style == "bytes" else sentencepiece(style)
    vocabulary = smol.vocabulary if style == "bytes" else Vocabulary(tokenizer, 300)
    tokens = tokenizer.encode(text).ids
    assume("\ufffd" not in tokenizer.decode(tokens))  # SmolLM2 has no token for some bytes.
    answer = generate(vocabulary, tokens)
    assert answer.text == tokenizer.decode(tokens, skip_special_tokens=True)
    assert b"".join(scored.data for scored in answer.tokens) == answer.text.encode()


def test_a_continuation_keeps_its_leading_space():
    tokenizer = sentencepiece("new")
    tokens = tokenizer.encode("ab").ids
    assert generate(Vocabulary(tokenizer, 300), tokens, starts_text=False).text == " ab"


def test_an_echo_is_the_text_as_sent_with_offsets_into_it():
    tokenizer, text = sentencepiece("new"), "ab é</s>"
    prompt = Prompt([tokenizer.token_to_id("<s>"), *tokenizer.encode(text).ids], text=text)
    choice = ChoiceDecoder(Vocabulary(tokenizer, 300), Options(), ReplyParser(), starts_text=False)
    answer = join_events(choice.echo(prompt, [Score(-1.0)] * 5))
    assert answer.text == text
    assert [scored.offset for scored in answer.packed[0].unpack()] == [0, 0, 2, 3, 3, 4]


def test_a_row_of_the_model_that_has_no_token_is_no_text():
    assert generate(Vocabulary(sentencepiece("new"), 300), [299, 97]).text == "a"


@QUICK
@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4)))
def test_stop_strings_act_as_if_the_text_came_letter_by_letter(chunks, stops):
    text = "".join(chunks)
    ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    matcher, shown = StopMatcher(stops), ""
    for chunk in chunks:
        safe, stop = matcher.feed(chunk)
        shown += safe
        if stop:
            break
    else:
        shown += matcher.held
    assert shown == (text[: min(ends)[1]] if ends else text)


def test_prompts_equal_those_of_transformers(smol, model_folder):
    from transformers import AutoTokenizer

    messages = [*HELLO, {"role": "assistant", "content": "Count:\n\n1.  2024 😀"}, *HELLO]
    theirs = AutoTokenizer.from_pretrained(model_folder)
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert encode_chat(smol, Chat(messages), 1000, "scope").tokens == expected


def test_the_router_does_not_import_torch(model_folder):
    code = (
        "import sys, pathlib, warmfleet.router.api.app as app;"
        "app.ServedModel.load(pathlib.Path(sys.argv[1]), 'm');"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, model_folder], check=True)


@pytest.fixture
def tiny_folder(tmp_path):
    sentencepiece("new").save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    return tmp_path


def test_a_template_file_with_a_bom_and_crlf_reads_like_a_clean_one(tiny_folder):
    path = tiny_folder / "mine.jinja"
    path.write_bytes(b"\xef\xbb\xbf{{ mood }}\r\n{{ messages[0].content }}")
    model = ServedModel.load(tiny_folder, "m", str(path))
    prompt = encode_chat(model, Chat(HELLO, template_kwargs={"mood": "calm"}), 1000, None)
    assert model.vocabulary.decode(prompt.tokens) == "calm\nHello"


@pytest.mark.parametrize(
    ("template", "words"), [("{% if %}", "invalid at line 1"), ("none.jinja", "cannot be read")]
)
def test_a_bad_template_is_named_at_the_start(tiny_folder, template, words):
    with pytest.raises(ValueError, match=words):
        ServedModel.load(tiny_folder, "m", template)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('Start with a system message') }}", "Start with a system message"),
        ("{{ 1 / (0 if add_generation_prompt else 1) }}", "division by zero"),
        ("{{ '\\ud83d' }}", "surrogates not allowed"),
    ],
)
def test_a_template_that_fails_refuses_the_request(tiny_folder, template, words):
    model = ServedModel.load(tiny_folder, "m", template)
    with pytest.raises(Refusal, match=words) as raised:
        encode_chat(model, Chat(HELLO), 1000, None)
    assert raised.value.status == 400


def test_messages_are_located_under_a_template_with_no_special_token(tiny_folder):
    template = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
    model = ServedModel.load(tiny_folder, "m", template)
    messages = [{"role": "user", "content": words} for words in ("one", "twö", "three")]
    prompt = encode_chat(model, Chat(messages), 1000, None)
    for index, shared in enumerate(["[on", "[one][tw", "[one][twö][th"]):
        assert prompt.first_uncached_message(len(model.tokenizer.encode(shared))) == index


def test_the_generation_config_gives_defaults_and_end_tokens(model_folder, tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json", "config.json"):
        shutil.copy(model_folder / name, tmp_path)
    config = {"temperature": 0.6, "top_k": 20, "top_p": None, "eos_token_id": [0, 7]}
    (tmp_path / "generation_config.json").write_text(json.dumps(config), "utf-8-sig")
    model = ServedModel.load(tmp_path, "m")
    assert model.end_tokens == (0, 2, 7)
    assert [model.defaults[key] for key in ("temperature", "top_k", "top_p")] == [0.6, 20, 1.0]
