"""What the client is told when its request has been forwarded to another process, and that went wrong."""

from collections.abc import Callable
from typing import Literal

from bridge.core.errors import Reason
from bridge.core.settings import FrontSettings
from bridge.fleet.forwarder import AtCapacity, Broken, Declined, Forwarder, Unreached
from bridge.fleet.relay import Relay
from bridge.front.endpoint import ClassifiedRequest
from bridge.front.modern.listen import closing
from bridge.http.exchange import RETRY_SOON, HttpError, Send
from bridge.protocol import jsonrpc
from bridge.protocol.jsonrpc import Response

# Unless a request was "answered", nothing of it has run, and it may be served elsewhere.
Delivery = Literal["answered", "declined", "unreached"]


class Attempts:
    """Forwards one request, to one process after another if need be, and sees that it gets a response."""

    def __init__(self, request: ClassifiedRequest, settings: FrontSettings, send: Send, noun: str) -> None:
        """`noun` is what errors call the other process."""
        self._request = request
        self._exchange = request.exchange
        self._settings = settings
        self._relay = Relay(request.exchange, send)
        self._noun = noun

    async def forward(
        self,
        forwarder: Forwarder,
        address: str,
        headers: dict[bytes, bytes],
        count: Callable[[str], None] = lambda _: None,
    ) -> Delivery:
        """`count` is told the outcome, as the metrics name it. Raises `HttpError` if the process is full."""
        outcome = "ok"
        try:
            await forwarder.forward(self._relay, address, headers)
        except Unreached as cause:
            outcome = "unreached"
            return "declined" if isinstance(cause, Declined) else "unreached"
        except AtCapacity:
            outcome = "busy"  # it still has its state, so no other process may serve in its place
            text = f"The {self._noun} that must serve this request is at max_connections. Try again shortly."
            refusal = self.refusal("busy", text)
            refusal.headers.append(RETRY_SOON)
            raise refusal from None
        except Broken:
            outcome = "broken"
        finally:
            count(outcome)
        # In the middle of a body the connection is just closed, as the other process's own would have been.
        if outcome == "broken" and not self._relay.is_mid_body:
            if not self._request.requests and not self._exchange.streaming:
                return "unreached"  # it can be repeated
            await self.end_response(gracefully=False)
        return "answered"

    def refusal(self, reason: Reason, text: str) -> HttpError:
        """The 503 for a request that has not run."""
        cause = self._settings.error(reason, text, may_have_run=False)
        cause.id = self._request.requests[0].id if self._request.requests else None
        return HttpError(503, cause)

    async def end_response(self, gracefully: bool) -> None:
        """End a response that its owner left unfinished: a stream in good order, or else with errors."""
        exchange, requests = self._exchange, self._request.requests
        text = f"The {self._noun} that had the call stopped answering. It was not run again."
        lost = self._settings.error("interrupted", text, may_have_run=True).reply
        responses = [Response(each.id, closing(each.id) if gracefully else lost) for each in requests]
        if len(responses) == 1:
            await self._relay.void_partial_event()
            await exchange.respond(200, responses[0])
        elif exchange.streaming or not responses:  # some of a batch may have been answered already
            await exchange.stream(b"", more=False)
        else:
            await exchange.send_json(200, b"[%s]" % b",".join(map(jsonrpc.dump, responses)))
