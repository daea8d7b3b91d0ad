import socket
import subprocess
import sys

import pytest

from tests.tiny import edit_config, save_tiny_model
from warmfleet.cluster import environment, model_files
from warmfleet.cluster.application import build, resolve
from warmfleet.cluster.settings import SetupError, parse_settings, read_config_file

CLEAN = "model: some/model\nworkers: 2\nmax_running: 7\n"


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n").encode(),
        b"# mine\n---\nmodel: ' some/model '\nworkers: '2'\nmax-num-seqs: 7\nport:",
        b'{"model": "some/model", "workers": 2, "max_running": 7}',
    ],
)
def test_config_as_people_save_it_reads_like_a_clean_one(tmp_path, data):
    (tmp_path / "c.yaml").write_bytes(data)
    clean = parse_settings({"model": "some/model", "workers": 2, "max_running": 7})
    assert parse_settings(read_config_file(tmp_path / "c.yaml")) == clean


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("wrokers: 2", "no setting 'wrokers'. Did you mean workers"),
        ("workers: two", "workers: Input should be a valid integer"),
        ("workers: yes", "workers: it is not a yes or no"),
        ("admission: hopeful", "'reserve' or 'optimistic'"),
        ("workers: 1\nworkers: 2", "sets workers twice"),
        ("max_running: 1\nmax-num-seqs: 2", "max_running is given twice"),
        ("workers: 3\nmax_workers: 2", "below workers"),
        ("disk_cache: kv", "needs disk_cache_gib"),
        ("disk-cache-gib: 10", "needs disk_cache, the folder"),
        ("disk_cache: kv\ndisk_cache_gib: 0", "greater than 0"),
        ("redis: localhost", "redis://HOST:PORT"),
        ("a: 1\n\tb: 2", "line 2"),
        ("workers = 2", "one `setting: value` a line"),
        ("applications: []", "serve deploy"),
        ("[" * 5000, "nested too deeply"),
        ("#" * (2 << 20), "limit of 1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_config_names_its_cause(tmp_path, text, cause):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(SetupError, match=cause):
        parse_settings(read_config_file(tmp_path / "c.yaml"))


@pytest.mark.parametrize("args", [{"api_key": "hunter2"}, {"redis": "redis://:hunter2@here"}])
def test_serve_config_takes_no_secret(args):
    with pytest.raises(SetupError, match="takes no secret") as error:
        build(args)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("text", ["", "# none yet\n"])
def test_key_file_without_keys_never_leaves_the_server_open(tmp_path, text):
    (tmp_path / "keys").write_text(text)
    with pytest.raises(SetupError):
        environment.load_keyring(parse_settings({"api_key_file": tmp_path / "keys"}))


@pytest.mark.parametrize(
    ("nodes", "values", "expected"),
    [
        ([{"CPU": 8}], {}, ("cpu", 1, 8)),
        ([{"CPU": 8}], {"workers": 3}, ("cpu", 3, 2)),
        ([{"CPU": 2}], {"workers": 4}, ("cpu", 4, 1)),
        ([{"CPU": 8}] * 3, {"workers": 2}, ("cpu", 2, 8)),
        ([{"CPU": 8, "GPU": 4}] * 2, {}, ("cuda", 8, 2)),
    ],
)
def test_defaults_follow_the_hardware(model_folder, nodes, values, expected):
    settings = resolve(parse_settings({"model": str(model_folder), **values}), nodes)
    assert (settings.device, settings.workers, settings.threads) == expected


@pytest.mark.parametrize(
    ("gpus", "size", "expected"),
    [
        ([8], 4, 2),
        ([3, 3, 1, 0], 2, 2),
        ([1, 1], 2, "2 needs as many GPUs in one machine, and the most that one has is 1"),
        ([8], 3, "3 does not divide this model.* 1, 2, 4"),
    ],
)
def test_there_is_a_worker_for_each_n_gpus_of_a_node(tmp_path, gpus, size, expected):
    save_tiny_model(tmp_path)
    settings = parse_settings({"model": str(tmp_path), "tensor_parallel_size": size})
    nodes = [{"CPU": 8, "GPU": count} for count in gpus]
    if isinstance(expected, str):
        with pytest.raises(SetupError, match=expected):
            resolve(settings, nodes)
    else:
        assert resolve(settings, nodes).workers == expected


@pytest.mark.parametrize(
    ("saved", "asked", "expected"),
    [
        (None, "fp8", "fp8"),
        ("fp8", "fp8", None),
        ("awq", "awq_marlin", None),
        ("awq", "int4", "is in awq, not int4: leave out --quantization"),
        ("gptq", "awq", "is in gptq, not awq"),
        (None, "awq", "not quantised, so it cannot be read as awq"),
    ],
)
def test_quantization_may_name_the_checkpoints_own_format(saved, asked, expected):
    if expected in (None, asked):
        assert model_files.choose_quantization(saved, asked) == expected
    else:
        with pytest.raises(SetupError, match=expected):
            model_files.choose_quantization(saved, asked)


def test_a_cpu_computes_a_quantised_model_in_16_bits(tmp_path):
    save_tiny_model(tmp_path)

    def dtype(**values):
        return resolve(parse_settings({"model": str(tmp_path), **values}), [{"CPU": 1}]).dtype

    assert (dtype(), dtype(quantization="int8")) == ("float32", "bfloat16")
    edit_config(tmp_path, quantization_config={"quant_method": "awq", "bits": 4})
    assert (dtype(), dtype(dtype="float32")) == ("bfloat16", "float32")


def test_identity_follows_the_format_the_cache_and_the_split_only_when_they_are_set(tmp_path):
    def identity(**values):
        settings = parse_settings({"model": str(tmp_path), "dtype": "float32", **values})
        return model_files.identify(settings, tmp_path)

    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").write_text("weights")
    # What versions without these settings give, and so what their replicas will link with.
    assert identity(tensor_parallel_size=1, kv_cache_dtype="auto").startswith("aee3eae69f060c58")
    forms = [{}, {"kv_cache_dtype": "fp8"}, {"quantization": "fp8"}, {"quantization": "int8"}]
    identities = {identity(**it, tensor_parallel_size=size) for it in forms for size in (1, 2, 4)}
    assert len(identities) == 12
    replica = model_files.ModelFolder(parse_settings({"model": str(tmp_path)}), weights=False)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert identity() not in identities and replica.has_changed()


def test_identity_follows_weights_and_dtype_but_not_the_name(tmp_path):
    def identity(name, **values):
        settings = parse_settings({"model": str(tmp_path / name), "dtype": "float32", **values})
        return model_files.identify(settings, tmp_path / name)

    save_tiny_model(tmp_path / "a")
    before = identity("a")
    (tmp_path / "a").rename(tmp_path / "b")
    assert identity("b") == before != identity("b", dtype="bfloat16")
    weights = tmp_path / "b/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-5000] + b"\1" * 5000)
    assert identity("b") != before


def test_busy_port_and_missing_model_each_give_one_line(tmp_path):
    def complaint(*arguments):
        command = [sys.executable, "-m", "warmfleet.cluster", "serve", *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert result.returncode == 1
        (line,) = result.stderr.splitlines()
        return line

    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert f"127.0.0.1:{port}: Address already in use" in complaint("--port", port)
    assert "neither a folder nor on the hub" in complaint(tmp_path / "no/model", "--port", port)
