"""One session on the standard input and output of a real process."""

import os
import signal
import sys
import threading
import time

from tests.support.puppet.sessions import process_session
from tests.support.puppet.threads import PATIENCE, ThreadRuntime, complete


def main(home, options):
    lock = threading.Lock()

    def write(data):
        with lock:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()

    signal.signal(signal.SIGTERM, lambda *_: options.get("stubborn") or os._exit(0))
    session = process_session(ThreadRuntime(), home, options, os.getpid(), write)
    complete(session.play(options.get("at_start", [])))
    for line in sys.stdin.buffer:
        session.receive(line.decode())
    if options.get("stubborn"):
        time.sleep(PATIENCE)
    os._exit(0)
