"""Coverage-guided fuzzing: `python -m tests.fuzz TARGET [SECONDS]`. Needs the `fuzz` extra.

It stops at the first input that breaks a promise, and prints it.
Keep that as a test in tests/unit, in the file of its subject.
"""

import argparse
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["bridge"]):
    from tests.fuzz.targets import TARGETS, WORDS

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
atheris.Setup([parser.prog, str(corpus), *(f"-{name}={value}" for name, value in flags.items())], target)
atheris.Fuzz()
