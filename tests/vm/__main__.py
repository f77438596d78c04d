"""Follows docs/systemd.md under a real systemd, and checks what it promises. See README.md."""

import argparse
import os
import sys
import time
import traceback
from pathlib import Path

from tests.vm import lifecycle, sandbox, service, sign_in, upgrades
from tests.vm.machine import journal, sh, stop_everything

CHECKS = {
    name.removeprefix("check_"): function
    for module in (sandbox, lifecycle, upgrades, sign_in)
    for name, function in vars(module).items()
    if name.startswith("check_")
}


def passes(name, check):
    began, verdict = time.time(), "PASS"
    try:
        check()
    except Exception:
        verdict = "FAIL"
        events = [line for line in journal(began).splitlines() if '"outcome": "ok"' not in line]
        print(traceback.format_exc(), *events[-30:], sep="\n")
        stop_everything()
    print(verdict, name, f"({time.time() - began:.0f} s)", flush=True)
    return verdict == "PASS"


def main():
    parser = argparse.ArgumentParser(
        prog="python3 -m tests.vm", description=__doc__, epilog=f"checks: {', '.join(CHECKS)}"
    )
    parser.add_argument("--disposable", action="store_true", help="confirm that this machine may be changed")
    parser.add_argument("names", nargs="*", metavar="CHECK", help="the checks to run (all)")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in CHECKS]:
        parser.error(f"no such check: {unknown[0]}")
    if not arguments.disposable:
        parser.error("this installs services, adds a group and leaves them behind: give --disposable")
    if os.getuid() or not Path("/run/systemd/system").exists():
        parser.error("run this as root, on a machine that systemd has booted")
    if service.CONFIG.exists() and not service.PROBE.exists():
        parser.error(f"{service.CONFIG} belongs to an install that this script did not make")

    print(sh("systemctl --version").splitlines()[0], flush=True)
    stop_everything()
    if not passes("install", service.install):
        return 1
    failed = [name for name in arguments.names or CHECKS if not passes(name, CHECKS[name])]
    stop_everything()
    print(f"Failed: {', '.join(failed)}" if failed else "All passed.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
