"""Counts safecast's events for Prometheus. Needs `pip install ".[jax,prometheus]"`."""

import jax
import prometheus_client

import safecast

LABELS = ("kind", "framework", "rule", "verdict")
EVENTS = prometheus_client.Counter("safecast_events", "What safecast did and found", LABELS)


def count(event: safecast.Event) -> None:
    EVENTS.labels(*(getattr(event, label) or "" for label in LABELS)).inc()


safecast.install(verify=True, on_event=count)
jax.jit(lambda x: abs(x) >= 0)(float("nan"))

# A server would call prometheus_client.start_http_server, and alert on the kinds "wrong" and
# "unguarded".
print(prometheus_client.generate_latest().decode())
