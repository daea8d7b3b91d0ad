"""Hosts that run a minimal Debian: ssh, rsync, sudo and Python, with no venv module and no Redis.

They have no network, so what they would download is fetched first, and kept for the next run. A
folder of wheels stands in for PyPI, a folder of .deb files for Debian's mirror, and this machine's
cache for the model hub. apt and pip themselves are real. The hosts have no init system.
"""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from huggingface_hub import constants as hub

from tests.conftest import download_model
from tests.harness import ROOT
from tests.hosts.lab import run

RELEASE = "92e73a0"
USER = "operator1"
CACHE = Path(os.environ.get("BARE_HOSTS_CACHE") or Path.home() / ".cache/warmfleet/bare-hosts")
IMAGE, MIRROR = CACHE / "image", CACHE / "mirror"
INSTALLED = "openssh-server,openssh-client,rsync,sudo,python3,procps,iproute2"
ON_OFFER = ("python3-venv", "redis-tools", "redis-server")


def prepare():
    download_model()
    _once("image", INSTALLED, _make_image)
    _once("debs", f"{INSTALLED} {ON_OFFER}", _fetch_debs)
    for name, read in [
        ("wheels", lambda path: (ROOT / path).read_text()),
        ("released-wheels", lambda path: run("git", "show", f"{RELEASE}:{path}", cwd=ROOT)),
    ]:
        project = tomllib.loads(read("pyproject.toml"))
        wanted = project["build-system"]["requires"] + project["project"]["dependencies"]
        pins = read("constraints.txt")
        _once(name, f"{wanted} {pins}", _fetch_wheels, wanted, pins)


def run_beside_new_hosts(*words):
    """Return the command's exit status. It gets an empty folder on disk as $BARE_HOSTS_DESK."""
    with tempfile.TemporaryDirectory(dir=CACHE) as roots:
        for number in "123":
            run("cp", "--archive", IMAGE, f"{roots}/{number}")
        os.mkdir(f"{roots}/desk")
        variables = {"BARE_HOSTS_CACHE": CACHE, "BARE_HOSTS_DESK": f"{roots}/desk"}
        variables = {**os.environ, **variables, "HF_HUB_CACHE": hub.HF_HUB_CACHE}
        shares = ["--share", MIRROR, "--share", hub.HF_HUB_CACHE]
        rig = [ROOT / "tests/hosts/fake-hosts", "--roots", roots, *shares, "3", "--"]
        return subprocess.run([*rig, *words], cwd=ROOT, env=variables).returncode


def ssh(host, line, **options):
    flags = ["-i", os.environ["FAKE_HOSTS_KEY"], "-o", "StrictHostKeyChecking=no"]
    return run("ssh", *flags, f"{USER}@{host}", line, **options)


def _once(name, recipe, make, *arguments):
    stamp = CACHE / f"{name}.done"
    if not stamp.exists() or stamp.read_text() != recipe:
        print(f"Fetching the hosts' {name} into {CACHE}.", flush=True)
        stamp.unlink(missing_ok=True)
        make(*arguments)
        stamp.write_text(recipe)


def _make_image():
    assert shutil.which("debootstrap"), "this needs Debian, with the package debootstrap"
    shutil.rmtree(IMAGE, ignore_errors=True)
    IMAGE.mkdir(parents=True)
    suite = platform.freedesktop_os_release()["VERSION_CODENAME"]
    # In a namespace, so that no mount is left inside the image if this is interrupted.
    options = ["--variant=minbase", f"--include={INSTALLED}"]
    run("unshare", "--mount", "debootstrap", *options, suite, IMAGE)
    run("chroot", IMAGE, "useradd", "--create-home", "--shell=/bin/bash", "--password=*", USER)
    run("chroot", IMAGE, "apt-get", "clean")
    (IMAGE / "root").chmod(0o755)  # The shared folders may lie under it.
    for path, text in {
        "etc/sudoers.d/operator": f"{USER} ALL=(ALL) NOPASSWD: ALL",
        "etc/apt/sources.list": f"deb [trusted=yes] file:{MIRROR}/debs ./",
        "etc/pip.conf": f"[install]\nno-index = yes\nfind-links = {MIRROR}/wheels\ncompile = no",
    }.items():
        (IMAGE / path).write_text(f"{text}\n")


def _fetch_debs():
    folder = MIRROR / "debs"
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "partial").mkdir(parents=True)
    as_image = [f"-oDir::State::status={IMAGE}/var/lib/dpkg/status", f"-oDir::Cache={CACHE}"]
    download = ["install", "-y", "--download-only", "--no-install-recommends", *ON_OFFER]
    run("apt-get", *as_image, f"-oDir::Cache::archives={folder}", *download)
    entries = []
    for path in list(folder.glob("*.deb")):
        path = path.rename(folder / path.name.replace("%", "_"))  # apt reads the name as a URL.
        data = path.read_bytes()
        place = f"Filename: ./{path.name}\nSize: {len(data)}\n"
        digest = f"SHA256: {hashlib.sha256(data).hexdigest()}\n"
        entries.append(run("dpkg-deb", "--field", path) + place + digest)
    (folder / "Packages").write_text("\n".join(entries))


def _fetch_wheels(wanted, pins):
    (CACHE / "constraints.txt").write_text(pins)
    pip = [sys.executable, "-m", "pip", "--python", "/usr/bin/python3"]  # The hosts' version.
    options = ["--dest", MIRROR / "wheels", "--constraint", CACHE / "constraints.txt"]
    run(*pip, "download", "--only-binary=:all:", *options, *wanted)
