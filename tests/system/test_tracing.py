"""Spans, as a real collector receives them."""

import threading
from http.server import HTTPServer
from unittest.mock import Mock

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from bridge.core.settings import Tracing
from bridge.telemetry import tracing
from tests.support.puppet import sockets

TRACE, SPAN = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACED = {"traceparent": f"00-{TRACE}-{SPAN}-01"}


class Collector(HTTPServer):
    class Handler(sockets.Handler):
        def do_POST(self):
            self.body = self.rfile.read(int(self.headers["content-length"]))
            self.server.exports.append(self)
            self.answer(200)
            self.close_connection = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.url, self.exports = f"http://127.0.0.1:{self.server_port}", []

    @property
    def batches(self):
        return [ExportTraceServiceRequest.FromString(each.body).resource_spans[0] for each in self.exports]

    @property
    def spans(self):
        return [span for batch in self.batches for span in batch.scope_spans[0].spans]


@pytest.fixture
def collector():
    with Collector() as collector:
        threading.Thread(target=collector.serve_forever, args=[0.02], daemon=True).start()
        yield collector
        collector.shutdown()


def attributes(holder):
    return {each.key: each.value.string_value for each in holder.attributes}


async def test_a_span_joins_the_clients_trace_and_is_the_servers_parent(site, collector):
    puppet = site.add("a")
    site.start(tracing={"endpoint": collector.url, "headers": {"X-Key": "k"}})
    await site.client("a").call(["finish", {"error": {"code": 1, "message": "private"}}], meta=TRACED)
    assert site.daemon.stop() == 0
    [export], [span] = collector.exports, collector.spans
    assert (export.path, export.headers["x-key"], span.name) == ("/v1/traces", "k", "tools/call run")
    assert (span.trace_id.hex(), span.parent_span_id.hex(), span.status.code) == (
        TRACE,
        SPAN,
        span.status.STATUS_CODE_ERROR,
    )
    assert attributes(span)["gen_ai.operation.name"] == "execute_tool"
    assert (
        puppet.received("tools/call")[0]["params"]["_meta"]["traceparent"]
        == f"00-{TRACE}-{span.span_id.hex()}-01"
    )
    assert b"private" not in export.body


async def test_a_span_has_the_errors_code_and_fails_unless_the_client_is_at_fault(site, collector):
    site.add("a")
    client = site.start(tracing={"endpoint": collector.url}).client("a")
    cases = [  # a step, then the status code, the error's type and the bridge's outcome
        (["finish", {"result": {"content": []}}], None, None, "ok"),
        (["finish", {"result": {"content": [], "isError": True}}], None, "tool_error", "tool_error"),
        (["finish", {"error": {"code": 0, "message": "m"}}], "0", "0", "error"),
        (["finish", {"error": {"code": -32603, "message": "m"}}], "-32603", "-32603", "error"),
        (["finish", {"error": {"code": -32602, "message": "m"}}], "-32602", None, "error"),
        (["exit"], "-32603", "-32603", "server_exited"),
    ]
    for step, *_ in cases:
        await client.call(step)
    assert site.daemon.stop() == 0
    names = "rpc.response.status_code", "error.type", "mcp_bridge.outcome"
    for span, (_, *expected) in zip(collector.spans, cases, strict=True):
        assert [attributes(span).get(name) for name in names] == expected
        assert (span.status.code == span.status.STATUS_CODE_ERROR) == ("error.type" in attributes(span))


async def test_the_standard_variables_stand_in_for_the_keys(site, collector):
    site.add("a")
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"{collector.url}/otlp", "OTEL_EXPORTER_OTLP_HEADERS": "x-key=k"}
    await site.start(env, tracing={}).client("a").call()
    assert site.daemon.stop() == 0
    assert [(each.path, each.headers["x-key"]) for each in collector.exports] == [("/otlp/v1/traces", "k")]


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"OTEL_SERVICE_NAME": ""}, {"service.name": "mcp-bridge"}),
        (
            {"OTEL_SERVICE_NAME": "edge", "OTEL_RESOURCE_ATTRIBUTES": "service.name=b"},
            {"service.name": "edge"},
        ),
        (
            {"OTEL_RESOURCE_ATTRIBUTES": "service.name=b,service.version=7,team=a%20b"},
            {"service.name": "b", "service.version": "7", "team": "a b"},
        ),
    ],
)
async def test_the_standard_variables_name_the_service(site, collector, env, expected):
    site.add("a")
    await site.start(env, tracing={"endpoint": collector.url}).client("a").call()
    assert site.daemon.stop() == 0
    assert attributes(collector.batches[0].resource).items() >= expected.items()


@pytest.mark.parametrize(
    "env",
    [{"OTEL_SDK_DISABLED": "true"}, {"OTEL_TRACES_EXPORTER": "none"}, {"OTEL_TRACES_SAMPLER": "always_off"}],
)
async def test_the_standard_variables_turn_the_export_off_and_the_trace_still_goes_on(site, collector, env):
    puppet = site.add("a")
    assert (await site.start(env, tracing={"endpoint": collector.url}).client("a").call(meta=TRACED)).report
    assert site.daemon.stop() == 0
    assert collector.exports == []
    assert TRACE in puppet.received("tools/call")[0]["params"]["_meta"]["traceparent"]


@pytest.mark.parametrize(
    ("env", "seconds"),
    [
        ({}, 2),
        ({"TIMEOUT": "soon"}, 2),
        ({"TIMEOUT": "300"}, 0.3),
        ({"TIMEOUT": "300", "TRACES_TIMEOUT": "5000"}, 5),
    ],
)
def test_the_exporters_timeout_is_in_milliseconds(monkeypatch, env, seconds):
    exporter = Mock()
    monkeypatch.setattr(tracing, "OTLPSpanExporter", exporter)
    monkeypatch.setattr(tracing, "BatchSpanProcessor", Mock())
    for name, value in env.items():
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", value)
    tracing.Tracer(Tracing(endpoint="http://127.0.0.1"))
    assert exporter.call_args.kwargs["timeout"] == seconds
