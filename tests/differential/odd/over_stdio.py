"""An odd server as a command: `python -m tests.differential.odd.over_stdio QUIRK JOURNAL`."""

import json
import sys
from queue import SimpleQueue
from threading import Thread

from tests.differential.odd.server import Session, encode
from tests.differential.quirks.commands import QUIRKS


def read(session, requests):
    """Answers skip the queue, since the request at its head may be waiting for one."""
    # Not sys.stdin, whose lock Python wants when it exits.
    with open(0, "rb") as stdin:
        for message in map(json.loads, stdin):
            (requests.put if "method" in message else session.receive)(message)
    requests.put(None)


def main(name, journal):
    session, requests = Session(QUIRKS[name], journal), SimpleQueue()
    frame = session.quirk.frame or (lambda message: encode(message) + b"\n")
    Thread(target=read, args=(session, requests), daemon=True).start()
    for request in iter(requests.get, None):
        for reply in session.receive(request):
            sys.stdout.buffer.write(reply if isinstance(reply, bytes) else frame(reply))
            sys.stdout.buffer.flush()


main(*sys.argv[1:])
