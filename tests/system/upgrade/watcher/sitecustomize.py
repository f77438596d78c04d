"""Runs inside a bridge, and lists in `$LATE_READS` what it imports or opens of its own once it serves."""

import os
import sys
import sysconfig
from importlib.util import find_spec

import structlog

RECORD = os.environ["LATE_READS"]


def record(line):
    with open(RECORD, "a") as file:  # noqa: PTH123
        print(line, file=file)


class Finder:
    """Sees every import, which the audit event does not: `importlib.import_module` raises none."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name.partition(".")[0] not in sys.stdlib_module_names and not name.startswith("_sysconfigdata"):
            record(f"import {name}")


def watch():
    folders = [
        *find_spec("bridge").submodule_search_locations,
        *map(sysconfig.get_path, ["purelib", "platlib"]),
    ]
    replaced_by_pip = tuple(folder + os.sep for folder in folders)

    def audit(event, args):
        if event not in ("open", "os.listdir", "os.scandir"):
            return
        path = str(args[0])
        if path.endswith("raises.env"):
            raise RuntimeError("a bug, so that the bridge logs a traceback")
        is_for_traceback = sys._getframe(1).f_globals["__name__"] == "tokenize"
        if (path + os.sep).startswith(replaced_by_pip) and not is_for_traceback:
            record(f"{event} {path}")

    sys.meta_path.insert(0, Finder)
    sys.addaudithook(audit)
    record("serving")


def add_log_level(logger, method, event, original=structlog.processors.add_log_level):
    """Begin at the very line, so that nothing slips by while the test is reading the log."""
    if event["event"] == "serving" and Finder not in sys.meta_path:
        watch()
    return original(logger, method, event)


structlog.processors.add_log_level = add_log_level
