"""One session on standard input and output."""

import os
import signal
import sys
import threading
import time

from tests.support.puppet import PATIENCE, is_modern
from tests.support.puppet.script import Run
from tests.support.puppet.sessions import ModernSession, Session


def main(home, options):
    lock = threading.Lock()

    def write(text, about):
        with lock:
            sys.stdout.buffer.write(text.encode() + options.get("newline", "\n").encode())
            sys.stdout.buffer.flush()

    signal.signal(signal.SIGTERM, lambda *_: options.get("stubborn") or os._exit(0))
    session = (ModernSession if is_modern(home) else Session)(home, options, str(os.getpid()), write)
    session.note({"mark": "started"})
    Run(session, {}).play(options.get("at_start", []))
    for line in sys.stdin.buffer:
        session.receive(line.decode())
    if options.get("stubborn"):
        time.sleep(PATIENCE)
    os._exit(0)
