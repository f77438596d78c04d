"""Spans, as a real collector receives them."""

import queue
import threading
from http.server import HTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.puppet import sockets

TRACE, SPAN = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACED = {"traceparent": f"00-{TRACE}-{SPAN}-01"}


async def test_a_span_joins_the_clients_trace_and_is_the_servers_parent(site):
    class Collector(sockets.Handler):
        def do_POST(self):
            exports.put(
                (self.path, self.headers["x-key"], self.rfile.read(int(self.headers["content-length"])))
            )
            self.answer(200)

    exports, puppet = queue.Queue(), site.add("a")
    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.handle_request, daemon=True).start()
        site.start(
            tracing={"endpoint": f"http://127.0.0.1:{collector.server_port}", "headers": {"X-Key": "k"}}
        )
        await site.client("a").call(["finish", {"error": {"code": 1, "message": "private"}}], meta=TRACED)
        assert site.daemon.stop() == 0
        path, key, body = exports.get(timeout=30)
    [span] = ExportTraceServiceRequest.FromString(body).resource_spans[0].scope_spans[0].spans
    assert (path, key, span.name) == ("/v1/traces", "k", "tools/call run")
    assert (span.trace_id.hex(), span.parent_span_id.hex(), span.status.code) == (
        TRACE,
        SPAN,
        span.status.STATUS_CODE_ERROR,
    )
    assert (
        puppet.received("tools/call")[0]["params"]["_meta"]["traceparent"]
        == f"00-{TRACE}-{span.span_id.hex()}-01"
    )
    assert b"private" not in body
