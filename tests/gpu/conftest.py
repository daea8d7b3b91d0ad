from importlib.util import find_spec

if find_spec("triton") is None:  # It has wheels only for Linux.
    collect_ignore_glob = ["test_*.py"]
