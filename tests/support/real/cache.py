"""Installs third-party peers on first use, into a cache outside the checkout. Call these from fixtures."""

import fcntl
import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

NPM_PACKAGES = {
    "node": "22.23.3",  # The conformance suite needs 22, whatever the system has.
    "@hono/node-server": "2.1.13",
    "@modelcontextprotocol/client": "2.6.0",
    "@modelcontextprotocol/conformance": "0.2.0-alpha.12",
    "@modelcontextprotocol/sdk": "1.32.3",
    "@modelcontextprotocol/server": "2.6.0",
    "@modelcontextprotocol/server-basic-vanillajs": "2.0.3",
    "@modelcontextprotocol/server-everything": "2026.8.31",
    "@modelcontextprotocol/server-filesystem": "2026.8.31",
    "@modelcontextprotocol/server-sequential-thinking": "2026.8.31",
    "server-basic-vanillajs-1": "npm:@modelcontextprotocol/server-basic-vanillajs@1.7.5",
}
UV = [sys.executable, "-m", "uv"]
# These releases accept a pydantic that they cannot be imported with.
ALSO_PINNED = {"1.9.0": ["pydantic<2.12"], "1.2.0": ["pydantic<2.12"]}


def python_with(package, version):
    """The interpreter of a virtual environment that holds `package==version`."""
    requirements = [f"{package}=={version}", *ALSO_PINNED.get(version, [])]

    def install(directory):
        too_new = version in ALSO_PINNED and sys.version_info >= (3, 14)  # for that pydantic
        _run(*UV, "venv", "--python", ">=3.11,<3.14" if too_new else sys.executable, directory)
        _run(*UV, "pip", "install", "--python", directory, *requirements)

    return (
        _cached(f"{package}-{version}", [requirements, sys.version, sys.base_prefix], install) / "bin/python"
    )


def python_with_example(path, version):
    """The same, with an example of the Python SDK, which only the SDK's source distribution has."""
    sdk = f"mcp=={version}"

    def install(directory):
        _run(*UV, "venv", "--python", sys.executable, directory)
        _run(*UV, "pip", "install", "--python", directory, "pip")  # uv cannot download without installing
        download = ["download", "--no-deps", "--no-binary", "mcp", "--dest", directory, sdk]
        _run(directory / "bin/python", "-m", "pip", *download)
        [archive], example = directory.glob("*.tar.gz"), f"mcp-{version}/examples/{path}/"
        with tarfile.open(archive) as source:
            source.extraction_filter = getattr(tarfile, "data_filter", None)  # since Python 3.11.4
            source.extractall(directory, [each for each in source if each.name.startswith(example)])
        archive.unlink()
        _run(*UV, "pip", "install", "--python", directory, "--compile-bytecode", sdk, directory / example)

    return _cached(Path(path).name, [path, sdk, sys.version, sys.base_prefix], install) / "bin/python"


def node_modules(packages=NPM_PACKAGES):
    """The directory that holds these packages."""
    if not (shutil.which("node") and shutil.which("npm")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Node.js and npm on the PATH")

    def install(directory):
        # The `node` package fetches its binary in an install script, which newer npm wants approved.
        manifest = {"private": True, "dependencies": packages, "allowScripts": {"node": True}}
        (directory / "package.json").write_text(json.dumps(manifest))
        _run("npm", "install", "--no-package-lock", "--no-audit", "--no-fund", cwd=directory)
        if "node" in packages:
            _run(directory / "node_modules/.bin/node", "--version")

    return _cached("npm", packages, install) / "node_modules"


def node():
    """The pinned Node.js. It lives among the packages, so `createRequire(process.execPath)` finds them."""
    return node_modules() / ".bin/node"


def npm_command(name):
    """The command line of a program from NPM_PACKAGES."""
    return [node(), node_modules() / ".bin" / name]


def _cached(name, pins, install):
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "mcp-bridge-tests"
    root.mkdir(parents=True, exist_ok=True)
    key = hashlib.sha256(json.dumps([pins, sys.platform, platform.machine()]).encode()).hexdigest()[:12]
    directory = root / f"{name}-{key}"
    finished = directory / "finished"
    with (root / f"{directory.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not finished.exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            install(directory)
            finished.touch()
    return directory


def _run(*command, cwd=None):
    done = subprocess.run(
        command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=900
    )
    if done.returncode:
        pytest.fail(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}", pytrace=False)
