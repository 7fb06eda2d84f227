"""Adds safecast's events to OpenTelemetry's spans. Needs `pip install ".[jax,opentelemetry]"`."""

import jax
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

import safecast

provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter()))  # or your own exporter


def add_to_span(event: safecast.Event) -> None:
    fields = {name: value for name, value in event.to_json().items() if value is not None}
    trace.get_current_span().add_event(f"safecast.{event.kind}", fields)


safecast.install(verify=True, on_event=add_to_span)
with provider.get_tracer(__name__).start_as_current_span("request"):
    jax.jit(lambda x: abs(x) >= 0)(float("nan"))
