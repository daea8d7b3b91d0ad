"""A prompt's ids are the publisher's own, and grammars work, however the tokenizer was saved."""

import json
import shutil
import subprocess
import sys
from importlib.resources import files

import pytest
import torch
from llguidance import LLMatcher
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from transformers import AutoTokenizer

from tests.worker.real import engine_for, request, run
from warmfleet.kernels.reference import ReferenceKernels
from warmfleet.router.api.generation import check_prompt
from warmfleet.router.api.prompts import encode_chat, encode_plain
from warmfleet.router.api.query import Chat, Options, Query
from warmfleet.router.backend import Refusal
from warmfleet.router.text.model import ServedModel
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.model.transformer import Transformer
from warmfleet.worker.model.weights import random_weights
from warmfleet.worker.protocol import Sampling
from warmfleet.worker.tokenizer import load_tokenizer

TEKKEN = files("mistral_common") / "data" / "tekken_240911.json"
SENTENCEPIECE = files("mistral_common") / "data" / "mistral_instruct_tokenizer_240323.model.v3"
LLAMA_3_PATTERN = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+"
TEXTS = [
    "'The' answer isn't 12345.678, it's camelCaseHTTPServer's.",
    "def f(x):\r\n\treturn x  # two  spaces\n\n\n/path/to\n/file   ",
    "港は静かだった。 नमस्ते दुनिया, é and 🧑‍🚀",
]
CHAT = [
    {"role": role, "content": text.strip()}
    for role, text in zip(["user", "assistant", "user"], TEXTS, strict=True)
]


def write_json(path, content):
    path.write_text(json.dumps(content))


@pytest.fixture(scope="module")
def mistral_folders(tmp_path_factory):
    """Mistral Small 3.2 comes with tekken.json alone, and 3.1 with a flawed tokenizer.json."""
    native, converted = tmp_path_factory.mktemp("native"), tmp_path_factory.mktemp("converted")
    shutil.copy(TEKKEN, native / "tekken.json")
    tokenizer = load_tokenizer(native)
    described = json.loads(tokenizer.backend_tokenizer.to_str())
    described["pre_tokenizer"]["pretokenizers"][0]["pattern"] = {"Regex": LLAMA_3_PATTERN}
    write_json(converted / "tokenizer.json", described)
    write_json(converted / "chat_template.json", {"chat_template": tokenizer.chat_template})
    special = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "LlamaTokenizerFast"}
    write_json(converted / "tokenizer_config.json", special)
    for folder in native, converted:
        text = {"model_type": "mistral", "vocab_size": 131072}
        write_json(folder / "config.json", {"model_type": "mistral3", "text_config": text})
    return {"native": native, "converted": converted}


@pytest.mark.parametrize("saved", ["native", "converted"])
def test_tekken_ids_equal_mistral_commons(mistral_folders, saved):
    model, theirs = (
        ServedModel.load(mistral_folders[saved], "m"),
        MistralTokenizer.from_file(TEKKEN),
    )
    assert (model.vocab_size, model.end_tokens) == (131072, (2,))
    for text in TEXTS:
        expected = theirs.instruct_tokenizer.tokenizer.encode(text, bos=True, eos=False)
        assert encode_plain(model, text, 1000, True).tokens == expected
        assert model.vocabulary.decode(expected[1:]) == text
    messages = [{"role": "system", "content": "Be brief."}, *CHAT]
    # Its own encoder moves the system prompt to the last question, which defeats any cache.
    first = {"role": "user", "content": "Be brief.\n\n" + CHAT[0]["content"]}
    request = ChatCompletionRequest(messages=[first, *CHAT[1:]])
    expected = theirs.encode_chat_completion(request).tokens
    assert encode_chat(model, Chat(messages), 1000, "scope").tokens == expected


def test_the_flawed_pattern_does_give_other_ids(mistral_folders):
    flawed = AutoTokenizer.from_pretrained(mistral_folders["converted"], fix_mistral_regex=False)
    assert flawed.encode(TEXTS[0]) != load_tokenizer(mistral_folders["native"]).encode(TEXTS[0])


def test_a_router_with_tekken_does_not_import_torch(mistral_folders):
    code = (
        "import sys, pathlib, warmfleet.router.api.app as app;"
        "app.ServedModel.load(pathlib.Path(sys.argv[1]), 'm');"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, mistral_folders["native"]], check=True)


@pytest.fixture
def sentencepiece_folder(tmp_path):
    shutil.copy(SENTENCEPIECE, tmp_path / "tokenizer.model")
    write_json(tmp_path / "config.json", {"model_type": "mixtral", "vocab_size": 32768})
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False}
    write_json(tmp_path / "tokenizer_config.json", settings)
    return tmp_path


@pytest.mark.parametrize("converted", [False, True])
def test_sentencepiece_ids_equal_mistral_commons(sentencepiece_folder, converted):
    if converted:
        load_tokenizer(sentencepiece_folder).save_pretrained(sentencepiece_folder)
    model = ServedModel.load(sentencepiece_folder, "m")
    theirs = MistralTokenizer.from_file(SENTENCEPIECE).instruct_tokenizer.tokenizer
    for text in TEXTS:
        assert encode_plain(model, text, 1000, True).tokens == theirs.encode(text, True, False)


def add_pad(tokenizer, folder):
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(folder)


def add_word(tokenizer, folder):
    tokenizer.add_tokens(["yes, "])
    tokenizer.save_pretrained(folder)


def add_pad_in_the_config_alone(tokenizer, folder):
    tokenizer.save_pretrained(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    write_json(folder / "tokenizer_config.json", settings | {"pad_token": "<pad>"})


def save_vocabulary_and_merges(tokenizer, folder):
    tokenizer.save_pretrained(folder)
    tokenizer.backend_tokenizer.model.save(str(folder))
    (folder / "tokenizer.json").unlink()


def check_structured_output(folder, vocab_size):
    """A worker's masks must spell the text that the router then reads."""
    model = ServedModel.load(folder, "m", vocab_size=vocab_size)
    config = ModelConfig(1, 16, 16, 1, 1, 16, vocab_size, 256)
    weights = random_weights(config, torch.float32, "cpu")
    engine = engine_for(Transformer(config, weights, ReferenceKernels()), folder)
    grammar = LLMatcher.grammar_from_regex("yes, é 港")
    sampling = Sampling(20, stop_token_ids=model.end_tokens, grammar=grammar)
    [answer] = run(engine, [request([5], sampling)])
    assert answer.failure is None and answer.outputs[-1].finish == "stop"
    assert model.vocabulary.decode(answer.tokens[:-1]) == "yes, é 港"
    return model


@pytest.mark.parametrize(
    "save", [add_pad, add_word, add_pad_in_the_config_alone, save_vocabulary_and_merges]
)
def test_structured_output_works_however_the_tokenizer_was_saved(save, model_folder, tmp_path):
    shutil.copy(model_folder / "config.json", tmp_path)
    save(AutoTokenizer.from_pretrained(model_folder), tmp_path)
    model = check_structured_output(tmp_path, 49152)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert encode_plain(model, TEXTS[0], 1000, True).tokens == theirs.encode(TEXTS[0])


def test_structured_output_works_with_no_tokenizer_json(mistral_folders, sentencepiece_folder):
    check_structured_output(mistral_folders["native"], 131072)
    check_structured_output(sentencepiece_folder, 32768)


def test_structured_output_works_when_the_model_has_fewer_rows_than_the_vocabulary(model_folder):
    check_structured_output(model_folder, 49000)


def test_a_prompt_with_a_token_that_the_model_lacks_is_refused(model_folder, tmp_path):
    shutil.copy(model_folder / "config.json", tmp_path)
    add_pad(AutoTokenizer.from_pretrained(model_folder), tmp_path)
    model = ServedModel.load(tmp_path, "m", allow_special_tokens=True)
    chat = Chat([{"role": "user", "content": "a <pad>"}])
    with pytest.raises(Refusal, match="outside 0 to 49151"):
        check_prompt(model, Query(chat, Options()), encode_chat(model, chat, 1000, None), 1000)


@pytest.mark.parametrize(
    ("content", "named"), [(None, "has no tokenizer"), ("{", r"tokenizer from .*tokenizer\.json")]
)
def test_a_missing_or_broken_tokenizer_is_named(content, named, tmp_path):
    if content:
        (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(ValueError, match=named):
        ServedModel.load(tmp_path, "m")
