"""Runs the bridge with the wall clock stopped: `stopped_clock.py SECONDS_SINCE_THE_EPOCH [ARG...]`.

Recorded tokens carry an expiry, so they would otherwise go stale. Timeouts use the monotonic clock, which
runs as usual.
"""

import runpy
import sys
import time

if __name__ == "__main__":
    now = float(sys.argv.pop(1))
    time.time, time.time_ns = lambda: now, lambda: int(now * 1e9)
    runpy.run_module("bridge", run_name="__main__")
