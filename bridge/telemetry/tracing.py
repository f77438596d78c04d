"""OpenTelemetry spans, sent by OTLP over HTTP. Only this file needs the `otel` extra.

Names and attributes follow OpenTelemetry's semantic conventions for MCP server spans.
"""

import os
from urllib.parse import urlsplit

from msgspec import structs
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from bridge import __version__
from bridge.core.interface import Call
from bridge.core.settings import Tracing
from bridge.protocol.raw_json import fields, read

_EXPORT_TIMEOUT = 2  # seconds; the standard 10 would hold up a stop while the collector is down
# The JSON-RPC errors that are the client's fault. Like HTTP's 4xx, they do not make a server's span an error.
_CLIENT_FAULTS = frozenset({-32700, -32600, -32601, -32602, -32002})
_PROPAGATOR = TraceContextTextMapPropagator()


class Span:
    """The span of one call."""

    def __init__(self, span: trace.Span) -> None:
        self._span = span

    def end(self, server: str, outcome: str, failed: bool, code: int | None) -> None:
        """`code` is that of a JSON-RPC error. Its message is left out, since it may quote arguments."""
        self._span.set_attributes({"mcp_bridge.server": server, "mcp_bridge.outcome": outcome})
        if code is not None:
            self._span.set_attribute("rpc.response.status_code", str(code))
        if failed and code not in _CLIENT_FAULTS:
            self._span.set_attribute("error.type", outcome if code is None else str(code))
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()


def _exporter(settings: Tracing) -> OTLPSpanExporter:
    """What the settings leave out, the exporter takes from the `OTEL_EXPORTER_OTLP_*` variables."""
    endpoint = settings.endpoint
    if endpoint and not urlsplit(endpoint).path.strip("/"):
        endpoint = endpoint.removesuffix("/") + "/v1/traces"
    # The specification gives these in milliseconds, and the SDK would read them as seconds.
    given = (os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "") for name in ("TRACES_TIMEOUT", "TIMEOUT"))
    timeout = next((int(each) / 1000 for each in given if each.isdecimal() and int(each)), _EXPORT_TIMEOUT)
    return OTLPSpanExporter(endpoint, headers=settings.headers, timeout=timeout)


class Tracer:
    """Starts a span for each call, and exports the finished ones in batches."""

    def __init__(self, settings: Tracing) -> None:
        defaults = Resource.create({"service.name": "mcp-bridge", "service.version": __version__})
        resource = defaults.merge(OTELResourceDetector().detect())  # the operator's variables come first
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        if os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() != "none":
            # It exports in a thread of its own.
            self._provider.add_span_processor(BatchSpanProcessor(_exporter(settings)))
        self._tracer = self._provider.get_tracer("bridge")

    def start(self, call: Call, method: str, name: str | None, parent: str) -> tuple[Span, Call, str]:
        """The span, the call with that span as its parent, and the span's `traceparent`."""
        trace_context = {"traceparent": parent, "tracestate": read(call.meta, "tracestate", str) or ""}
        attributes = {"mcp.method.name": method, "mcp.protocol.version": call.client.revision.name}
        if method == "tools/call":
            attributes["gen_ai.operation.name"] = "execute_tool"
        if name:
            attributes["gen_ai.tool.name" if method == "tools/call" else "gen_ai.prompt.name"] = name
        span = self._tracer.start_span(
            f"{method} {name}" if name else method,
            _PROPAGATOR.extract(trace_context),
            trace.SpanKind.SERVER,
            attributes,
        )
        _PROPAGATOR.inject(trace_context, trace.set_span_in_context(span))
        own = trace_context["traceparent"]
        if own:
            call = structs.replace(call, meta=call.meta | fields(traceparent=own))
        return Span(span), call, own

    def close(self) -> None:
        """Send what is left. This blocks."""
        self._provider.shutdown()
