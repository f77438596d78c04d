"""One HTTP request of a simulated client, with its response read as JSON or as a stream of events."""

import trio

from tests.model.wire import decode, encode

PATIENCE = 900  # seconds, far over the sum of the timeouts
_HEADERS = {"content-type": "application/json", "accept": "application/json, text/event-stream"}


class HttpRequest:
    def __init__(self, bridge, rng, caller, on_message):
        """`on_message` takes each request and notification that comes ahead of the response."""
        self.status = None
        self.headers = {}
        self.responses = []
        self.last_event_id = None
        self._bridge, self._rng, self._caller, self._on_message = bridge, rng, caller, on_message
        self._is_stream = False

    @property
    def reply(self):
        """The `result` or `error` of the response, under that key, or None if none has come."""
        for response in self.responses:
            return {key: response[key] for key in ("result", "error") if key in response}
        return None

    async def send(self, method, headers, message=None):
        """Returns when the response has ended. Cancel this to disconnect."""
        body = b"" if message is None else encode({"jsonrpc": "2.0", **message})
        await self._bridge.serve(self._caller, method, _HEADERS | headers, body, self._take)

    async def _take(self, event):
        if "status" in event:
            self.status = event["status"]
            self.headers = {name.decode(): value.decode() for name, value in event["headers"]}
            self._is_stream = self.headers.get("content-type") == "text/event-stream"
        body = event.get("body", b"")
        for data in self._data_in(body) if self._is_stream else filter(None, [body]):
            message = decode(data)
            if "method" in message:
                self._on_message(message)
            else:
                self.responses.append(message)
        if event.get("more_body"):
            await trio.sleep(self._rng.choice([0, 0, 0.025]))

    def _data_in(self, events):
        for line in events.splitlines():
            name, _, value = line.partition(b":")
            if name == b"id":
                self.last_event_id = value.strip().decode()
            elif name == b"data" and value.strip():
                yield value
