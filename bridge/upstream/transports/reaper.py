"""Kills the children's process groups if the bridge dies before it can stop them."""

import subprocess
from contextlib import suppress

# Each line replaces the list of groups. The kernel closes the pipe however the bridge ends.
_SCRIPT = """
trap '' HUP INT TERM
while read -r line; do groups=$line; done
for group in $groups; do kill -s KILL -- "-$group"; done
"""


class Reaper:
    """Tells a small shell process which groups are running. The shell kills them when its input closes."""

    def __init__(self) -> None:
        self._groups: set[int] = set()
        self._shell: subprocess.Popen[bytes] | None = None

    @property
    def groups(self) -> list[int]:
        return list(self._groups)

    def watch(self, group: int) -> None:
        self._groups.add(group)
        self._update()

    def release(self, group: int) -> None:
        self._groups.discard(group)
        self._update()

    def _update(self) -> None:
        # Without the shell, children are still stopped on every orderly exit.
        with suppress(OSError):
            if self._shell is None or self._shell.poll() is not None:
                self._shell = subprocess.Popen(
                    ["/bin/sh", "-c", _SCRIPT, "mcp-bridge-reaper"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    bufsize=0,
                    env={},
                    start_new_session=True,
                )
            assert self._shell.stdin
            self._shell.stdin.write(b" ".join(b"%d" % group for group in self._groups) + b"\n")

    def close(self) -> None:
        if self._shell is not None:
            self._shell.communicate()
