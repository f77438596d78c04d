"""Where a call's CPU time goes: `python -m tests.benchmarks.profile`. It needs wrk.

The bridge runs under a timer that notes, at each tick of its CPU time, which function is running.
"""

import json
import signal
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

SECONDS = 20


def serve_with_sampler(path):
    """Run the bridge. One SIGURG starts the sampling, and the next writes the counts to `path`."""
    from bridge.__main__ import run

    samples = Counter()

    def sample(_, frame):
        # Python handles a signal as it enters a function, by when the time was the caller's.
        has_just_begun = frame.f_lineno == frame.f_code.co_firstlineno and frame.f_back
        frame = frame.f_back if has_just_begun else frame
        samples[f"{frame.f_globals['__name__']}:{frame.f_code.co_qualname}"] += 1

    def toggle(*_):
        if samples:
            signal.setitimer(signal.ITIMER_PROF, 0)
            Path(path).write_text(json.dumps(samples))
        else:
            signal.set_wakeup_fd(-1)  # or each tick would wake Trio
            signal.signal(signal.SIGPROF, sample)
            signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)

    signal.signal(signal.SIGURG, toggle)
    run()


def part_of(function):
    package = function.partition(":")[0].split(".")
    if package[:3] == ["bridge", "core", "net"]:
        return "system calls to read and write"
    return ".".join(package[:2]) if package[0] == "bridge" else package[0]


def profile(bench, *flags):
    path = bench.directory / "samples.json"
    command = [sys.executable, "-m", "tests.benchmarks.profile", path, "serve", *flags]
    proxy = bench.start(lambda port: [*command[:5], "--listen", port, *command[5:]])
    proxy.load(32, 2)
    proxy.process.send_signal(signal.SIGURG)
    figures = proxy.load(32, SECONDS)
    proxy.process.send_signal(signal.SIGURG)
    time.sleep(0.5)
    functions, parts = Counter(json.loads(path.read_text())), Counter()
    for function, count in functions.items():
        parts[part_of(function)] += count
    print(f"  {figures.cpu_us:.0f} µs a call, in {len(functions)} functions")
    for counts in parts.most_common(14), functions.most_common(4):
        print("  " + ", ".join(f"{name} {count / functions.total():.1%}" for name, count in counts))


if __name__ == "__main__":
    if sys.argv[1:]:
        serve_with_sampler(sys.argv.pop(1))
    else:
        from tests.benchmarks.load import ECHO
        from tests.benchmarks.speed import Bench

        with ExitStack() as stack:
            bench = Bench(stack)
            print("a command", flush=True)
            profile(bench, "--", *ECHO)
            print("a URL", flush=True)
            profile(bench, "--url", bench.start(lambda port: [*ECHO, port]).root + "/mcp")
