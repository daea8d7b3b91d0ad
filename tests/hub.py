"""The trained models that tests download."""

from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download


def download(name, patterns=("*.json", "model*.safetensors", "*.txt")):
    """Return a model's folder, whose name is its commit.

    The commit is the one that the files come from. A mirror's description of a model may name
    another, which it does not hold.
    """
    commit = Path(hf_hub_download(name, "config.json")).parent.name
    return Path(snapshot_download(name, revision=commit, allow_patterns=list(patterns)))
