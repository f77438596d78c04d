"""What the benchmarks share: bridges in a scratch directory, and a client that costs little."""

import http.client
import itertools
import json
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from tests.support.real.daemon import Daemon


@contextmanager
def scratch(kind):
    """Yields a `Site` or a `Fleet`, and stops all that it started."""
    with ExitStack() as stack:
        directory, numbers = Path(stack.enter_context(tempfile.TemporaryDirectory())), itertools.count()

        def serve(*args, **options):
            daemon = Daemon(directory / f"{next(numbers)}.log", *args, **options)
            stack.callback(daemon.stop)
            return daemon

        stack.callback((site := kind(serve, directory)).close)
        yield site


def megabytes(daemon):
    return psutil.Process(daemon.process.pid).memory_info().rss / 1e6


class Wire:
    """Sends a test client's requests over one connection."""

    def __init__(self, client):
        self.client, self._url = client, urlsplit(client.url)
        self._connection = http.client.HTTPConnection(self._url.netloc, timeout=60)

    def begin(self, message):
        self._connection.request(
            "POST", self._url.path, json.dumps(message).encode(), self.client.headers(message)
        )
        return self._connection

    def close(self):
        """The next request opens another connection."""
        self._connection.close()

    def send(self, message):
        self.response = self.begin(message).getresponse()
        return self.response.read()

    def post(self, message):
        return json.loads(self.send(message) or "{}")

    def retry(self, request, asked, answer):
        """The request that answers `asked`."""
        result = asked["result"]
        retry = {
            "requestState": result["requestState"],
            "inputResponses": dict.fromkeys(result["inputRequests"], answer),
        }
        return request | {"params": request["params"] | retry}
