"""OpenTelemetry spans, sent by OTLP over HTTP. Only this file needs the `otel` extra."""

from urllib.parse import urlsplit

from msgspec import structs
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from bridge import __version__
from bridge.core.interface import Call
from bridge.core.settings import Tracing
from bridge.protocol.raw_json import fields, read

_EXPORT_TIMEOUT = 2
_PROPAGATOR = TraceContextTextMapPropagator()


class Span:
    """The span of one call."""

    def __init__(self, span: trace.Span) -> None:
        self._span = span

    def end(self, server: str, outcome: str, failed: bool) -> None:
        self._span.set_attributes({"mcp_bridge.server": server, "mcp_bridge.outcome": outcome})
        if failed:
            self._span.set_attribute("error.type", outcome)
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()


class Tracer:
    """Starts a span for each call, and exports the finished ones in batches."""

    def __init__(self, settings: Tracing) -> None:
        endpoint = settings.endpoint
        if not urlsplit(endpoint).path.strip("/"):
            endpoint = endpoint.removesuffix("/") + "/v1/traces"
        exporter = OTLPSpanExporter(endpoint, headers=settings.headers, timeout=_EXPORT_TIMEOUT)
        resource = Resource.create({"service.name": "mcp-bridge", "service.version": __version__})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))  # it exports in a thread of its own
        self._tracer = self._provider.get_tracer("bridge")

    def start(self, call: Call, method: str, name: str | None, parent: str) -> tuple[Span, Call, str]:
        """The span, the call with that span as its parent, and the span's `traceparent`."""
        trace_context = {"traceparent": parent, "tracestate": read(call.meta, "tracestate", str) or ""}
        attributes = {"mcp.method.name": method, "mcp.protocol.version": call.client.revision.name}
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
