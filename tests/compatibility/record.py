"""Records a release: `python -m tests.compatibility.record VENV/bin`, where VENV has that release installed.

The recording goes to `releases/VERSION`, and the tests then hold every later version to it. Its `config`
folder is written by hand. It starts as a copy of the latest release's: add the new keys to `every-key.toml`,
and record again. Once a release is out, its recording never changes.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import trio

from tests.compatibility import issued, surface
from tests.compatibility.workspace import HERE, RELEASES, Workspace

_WARNING = "# This is a test secret. It is public, so never use it in a real bridge.\n"


async def record(scripts):
    version = subprocess.check_output([scripts / "mcp-bridge", "--version"], text=True).split()[-1]
    release = HERE / "releases" / version
    if not release.exists():
        shutil.copytree(RELEASES[-1] / "config", release / "config")

    def save(name, document):
        (release / name).write_text(json.dumps(document, indent=1) + "\n")

    with Workspace(release, scripts) as workspace:
        recording = await issued.by_one_bridge(workspace)
        with (workspace.path / "state/secret").open("a") as secret:
            secret.write(_WARNING)
        shutil.rmtree(release / "state", ignore_errors=True)
        shutil.copytree(workspace.path / "state", release / "state", ignore=shutil.ignore_patterns("*.lock"))
        save("bridge.json", recording | {"report": workspace.serve("bridge.toml").servers("/report")})

        recording, second = await issued.by_a_replica(workspace)
        save("fleet.json", recording | {"metrics": sorted(set(surface.forward_metrics(second)))})

    offered = {}
    for name, part in surface.PARTS.items():
        with Workspace(release, scripts) as workspace:
            offered[name] = sorted(set(await part(workspace)))
    save("surface.json", offered)


if __name__ == "__main__":
    trio.run(record, Path(sys.argv[1]).absolute())
