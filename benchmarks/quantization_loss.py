"""What each way of shrinking a model costs in accuracy: `make quantization-loss`.

Every option reads the same tokens, and its distribution at each position is compared with that of
our own engine in float32.
"""

import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import numpy as np
import torch
import typer
from tokenizers import Tokenizer
from torch import Tensor

from benchmarks.gpu_check.states import Tables
from benchmarks.peers import engines
from benchmarks.servers import PEERS, cores, download, hardware, run
from warmfleet.kernels.cpu.backend import CpuKernels
from warmfleet.worker.model.census import take_census
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.model.loader import Form
from warmfleet.worker.model.transformer import Transformer
from warmfleet.worker.model.weights import load_weights

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DOCS = Path(__file__).parents[1] / "docs"
PASSAGE_TOKENS, BLOCK_SIZE = 512, 16


def read_passages(folder: Path, count: int) -> Tensor:  # [count, PASSAGE_TOKENS]
    """Evenly spaced passages of this project's docs, on which no model was trained."""
    text = "\n".join(path.read_text() for path in sorted(DOCS.glob("*.md")))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = torch.tensor(tokenizer.encode(text, add_special_tokens=False).ids)
    passages = tokens.unfold(0, PASSAGE_TOKENS, PASSAGE_TOKENS)
    if count > len(passages):
        raise typer.BadParameter(f"the docs have only {len(passages)} passages")
    return passages[:: len(passages) // count][:count]


def our_logits(
    form: Form, folder: Path, passages: Tensor, dtype: str = "bfloat16"
) -> Iterator[Tensor]:
    config, weights = ModelConfig.load(folder), load_weights(folder, getattr(torch, dtype), "cpu")
    model = Transformer(config, take_census(config, weights, form), CpuKernels())
    tables = Tables(model.layout(BLOCK_SIZE))
    batch = tables.batch([(0, 0, PASSAGE_TOKENS, ())])
    kv = model.new_kv(tables.num_blocks(), BLOCK_SIZE)
    for tokens in passages:
        plan = model.kernels.plan(batch, model.heads, BLOCK_SIZE)
        yield model.logits(model.forward(tokens, kv, plan))


def llama_cpp_logits(file_type: str, folder: Path, passages: Tensor) -> Iterator[Tensor]:
    """The file is what `llama-quantize` writes by default, with no importance matrix."""
    launch = engines.llama_cpp(engines.Setup(folder, engines.default_cache_gib(folder)))
    server, _, weights = map(Path, map(str, launch.command[:3]))
    bindings = _import_bindings(server.parent)
    with TemporaryDirectory() as scratch:
        path, options = Path(scratch) / "model.gguf", bindings.llama_model_quantize_default_params()
        options.ftype = getattr(bindings, f"LLAMA_FTYPE_MOSTLY_{file_type}")
        if bindings.llama_model_quantize(bytes(weights), bytes(path), options):
            raise RuntimeError(f"llama.cpp could not write {file_type}")
        threads = {"n_threads": len(cores()), "n_threads_batch": len(cores())}
        model = bindings.Llama(
            str(path), n_ctx=PASSAGE_TOKENS, logits_all=True, verbose=False, **threads
        )
        for tokens in passages:
            model.reset()
            model.eval(tokens.tolist())
            yield torch.from_numpy(np.array(model.scores[:PASSAGE_TOKENS]))
        model.close()


def _import_bindings(libraries: Path) -> Any:
    """llama.cpp's server gives only the best few tokens. Its source archive has Python bindings."""
    home = PEERS / "llama.cpp"
    if not (extras := home / "bindings").exists():
        run(sys.executable, "-m", "pip", "install", "-q", "--target", extras, "diskcache")
    sys.path += [str(extras), str(home / f"llama_cpp_python-{engines.LLAMA_CPP_PYTHON_VERSION}")]
    os.environ["LLAMA_CPP_LIB_PATH"] = str(libraries)
    bindings = import_module("llama_cpp")
    import_module("llama_cpp._logger").set_verbose(False)
    return bindings


OPTIONS: dict[str, Callable[[Path, Tensor], Iterator[Tensor]]] = {
    "bfloat16": partial(our_logits, Form()),
    "fp8-kv": partial(our_logits, Form(kv_cache_dtype="fp8")),
    "fp8": partial(our_logits, Form("fp8")),
    "int8": partial(our_logits, Form("int8")),
    "Q8_0": partial(llama_cpp_logits, "Q8_0"),
    "int4": partial(our_logits, Form("int4")),
    "Q4_0": partial(llama_cpp_logits, "Q4_0"),
}


def compare(exact: list[Tensor], found: Iterable[Tensor]) -> str:
    """Mean KL divergence from `exact`, its standard error over passages, and top-1 agreement."""
    divergences, agreements = [], []
    for logprobs, logits in zip(exact, found, strict=True):
        differences = logprobs - logits.log_softmax(1)
        divergences.append((logprobs.exp() * differences).sum(1).mean().item())
        agreements.append((logprobs.argmax(1) == logits.argmax(1)).float().mean().item())
    error = np.std(divergences, ddof=1) / math.sqrt(len(divergences))
    return f"{np.mean(divergences):.5f} ± {error:.5f} | {np.mean(agreements):.1%}"


def main(
    model: str = MODEL,
    passages: Annotated[int, typer.Option(min=2, help=f"Of {PASSAGE_TOKENS} tokens each")] = 16,
    only: Annotated[list[str] | None, typer.Option(help=", ".join(OPTIONS))] = None,
) -> None:
    if unknown := set(only or ()) - OPTIONS.keys():
        raise typer.BadParameter(f"{unknown.pop()} is not one of {', '.join(OPTIONS)}")
    folder = download(model)
    tokens = read_passages(folder, passages)
    exact = [logits.log_softmax(1) for logits in our_logits(Form(), folder, tokens, "float32")]
    print(f"{model}, {tokens.numel()} positions, {hardware()}\n")
    print("| Option | KL divergence, nats | Top-1 agreement |\n|---|--:|--:|")
    for name in only or OPTIONS:
        print(f"| {name} | {compare(exact, OPTIONS[name](folder, tokens))} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
