"""An OpenTelemetry span for each request, under vLLM's names. No text goes into one."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from ferrule.frontend.assembly import OpenRequest
from ferrule.text import checks

from ..errors import ApiError
from ..replies import Reply

_EXPORTERS = {"grpc": "grpc", "http/protobuf": "http"}
_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")


class Span:
    def __init__(self, span: Any) -> None:
        self._span = span
        self._reply: Reply | None = None

    def watch(self, reply: Reply) -> None:
        """The span will tell of this reply's tokens and timings."""
        self._reply = reply

    def fail(self, error: ApiError) -> None:
        """The message is left out, as it may quote the request."""
        from opentelemetry.trace import StatusCode

        self._span.set_status(StatusCode.ERROR, error.kind)
        self._span.set_attribute("error.type", str(error.status))

    def end(self) -> None:
        if self._reply and self._reply.requests:
            self._span.set_attributes(_attributes(self._reply.requests))
        self._span.end()


class Tracer:
    def __init__(self, provider: Any) -> None:
        from opentelemetry.trace import SpanKind
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        self._tracer, self._kind = provider.get_tracer("ferrule"), SpanKind.SERVER
        self._find_parent = TraceContextTextMapPropagator().extract

    def span(self, route: str, headers: Mapping[str, str]) -> Span:
        """Start one, as a child of the span that the header `traceparent` names."""
        parent, attributes = self._find_parent(headers), {"http.route": route}
        return Span(self._tracer.start_span("llm_request", parent, self._kind, attributes))


@contextmanager
def tracer_for(endpoint: str | None) -> Iterator[Tracer | None]:
    """A thread sends the spans in batches, and drops them if the collector falls behind."""
    if endpoint is None:
        yield None
        return
    usual = "http/protobuf" if endpoint.endswith("/v1/traces") else "grpc"
    protocol = next(filter(None, map(os.environ.get, _PROTOCOL_VARIABLES)), usual)
    package = _EXPORTERS[checks.choice(_PROTOCOL_VARIABLES[0], protocol, _EXPORTERS)]
    try:
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        exporters = import_module(f"opentelemetry.exporter.otlp.proto.{package}.trace_exporter")
    except ImportError as error:
        raise ValueError(
            f"--otlp-traces-endpoint needs OpenTelemetry ({error}); install Ferrule's `otel` extra"
        ) from error
    resource = Resource.create({"service.name": "ferrule"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(exporters.OTLPSpanExporter(endpoint)))
    try:
        yield Tracer(provider)
    finally:
        provider.shutdown()


def _attributes(requests: list[OpenRequest]) -> dict[str, str | float]:
    asked, params = [each.submission.request for each in requests], requests[0].submission.params
    attributes: dict[str, str | float | None] = {
        "request.id": asked[0].request_id,
        "request.max_tokens": params.max_tokens,
        "request.temperature": params.temperature,
        "request.top_p": params.top_p,
        "request.n": params.n,
        "usage.prompt_tokens": sum(len(each.prompt_ids) for each in asked),
        "usage.cache_read.input_tokens": sum(each.num_cached_tokens for each in requests),
        "usage.completion_tokens": sum(each.stats.num_generation_tokens for each in requests),
    }
    if begun := [each.stats for each in requests if each.stats.first_token_ts]:
        first = min(begun, key=lambda each: each.first_token_ts)
        decode = max(each.last_token_ts for each in begun) - first.first_token_ts
        attributes |= {
            "latency.time_in_queue": first.scheduled_ts - first.queued_ts,
            "latency.time_to_first_token": first.first_token_latency,
            "latency.time_in_model_prefill": first.first_token_ts - first.scheduled_ts,
            "latency.time_in_model_decode": decode,
            "latency.e2e": first.first_token_latency + decode,
        }
    return {f"gen_ai.{name}": value for name, value in attributes.items() if value is not None}
