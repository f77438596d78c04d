"""Coverage-guided fuzzing: `python -m tests.fuzz TARGET [SECONDS]`. Needs the `fuzz` extra.

It stops at the first input that breaks a promise, and prints it.
Keep that as a test in tests/unit, in the file of its subject.
"""

import argparse
import random
import re
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["bridge"]):
    from tests.fuzz import commands, http_targets, operations, sign_in  # noqa: F401 (they add to TARGETS)
    from tests.fuzz.targets import TARGETS, WORDS

_VALUE = re.compile(rb'"(?:[^"\\\n]|\\.)*"|-?\d+|true|false|null|\[[^\[\]\n]*\]|\{[^{}\n]*\}')
_ODD_VALUES = [
    *b'null true 0 -1 1.5 1e308 1e999 1^9 "" "^a" [] {} [null] [[]] {"a":{}} ^[^]'.split(),
    b"9" * 310,
    b"[" * 300 + b"]" * 300,
]
_ODD_TEXTS = (
    rb"\u0000 \u001b \ud83d \u2028 \n \\ \" ' % %zz ? # @ : / . , = [ { $ * \u00e9 \u4e2d xn--".split()
)


def mutate(data, max_size, seed):
    """Half of the time, change one JSON value. Nearly any change of bytes would only break the syntax."""
    choose = random.Random(seed).choice
    if not (values := list(_VALUE.finditer(data))) or choose([True, False]):
        return atheris.Mutate(data, max_size)
    start, end = (old := choose(values)).span()
    new = choose([choose(_ODD_VALUES), choose(values)[0]])
    if old[0].startswith(b'"') and choose([True, False]):
        start = end = choose(range(start + 1, end))
        new = choose(_ODD_TEXTS)
    return (data[:start] + new + data[end:])[:max_size]


parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
parser.add_argument("target", choices=TARGETS)
parser.add_argument("seconds", type=int, nargs="?", default=60)
args = parser.parse_args()
target, seeds = TARGETS[args.target]

# libFuzzer ends the process itself, so this stays behind, with the corpus and any failing input.
home = Path(tempfile.mkdtemp(prefix=f"fuzz-{args.target}-"))
(corpus := home / "corpus").mkdir()
for number, seed in enumerate(seeds):
    (corpus / str(number)).write_bytes(seed)
(home / "words").write_text("".join('"\\x' + word.hex(" ").replace(" ", "\\x") + '"\n' for word in WORDS))
flags = {
    "max_total_time": args.seconds,
    "max_len": 2048,
    "timeout": 10,
    "dict": home / "words",
    "artifact_prefix": f"{home}/",
    "print_final_stats": 1,
}
argv = [parser.prog, str(corpus), *(f"-{name}={value}" for name, value in flags.items())]
atheris.Setup(argv, target, custom_mutator=mutate)
atheris.Fuzz()
