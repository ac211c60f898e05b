"""Prometheus metrics, which ACCL_METRICS serves. They need the package prometheus-client."""

import errno
import itertools
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from accl import launcher, monitor
from accl._core import setting
from accl._text import log
from accl.errors import Error

if TYPE_CHECKING:
    from prometheus_client.core import Metric

LOOPBACK = "127.0.0.1"
PORTS_TRIED = 64

_lock = threading.Lock()
_tried = False
_server: Any = None


class Collector:
    """For a program that has a registry of its own: `registry.register(Collector())`."""

    def collect(self) -> "Iterator[Metric]":
        stats = monitor.stats()
        rank = "" if stats["rank"] is None else str(stats["rank"])
        yield from _present(stats, rank)
        yield from _calls(stats["calls"], rank)
        yield from _peers(stats["peers"], rank)


def _present(stats: monitor.Stats, rank: str) -> "Iterator[Metric]":
    from prometheus_client.core import GaugeMetricFamily

    for name, meaning, value in [
        ("accl_open_groups", "Groups that are open.", stats["open_groups"]),
        (
            "accl_oldest_call_seconds",
            "Age of the oldest collective that is running.",
            stats["oldest_call_seconds"],
        ),
    ]:
        gauge = GaugeMetricFamily(name, meaning, labels=["rank"])
        gauge.add_metric([rank], value)
        yield gauge


def _calls(rows: list[monitor.CallStats], rank: str) -> "Iterator[Metric]":
    from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
    from prometheus_client.utils import floatToGoString

    labels = ["rank", "group", "operation", "memory"]
    calls = CounterMetricFamily("accl_calls", "Calls that succeeded.", labels=labels)
    failures = CounterMetricFamily("accl_failures", "Calls that failed.", labels=labels)
    moved = CounterMetricFamily("accl_bytes", "Size of the calls that succeeded.", labels=labels)
    latency = HistogramMetricFamily(
        "accl_call_duration_seconds", "From a call's start to its end.", labels=labels
    )
    bounds = [floatToGoString(bound) for bound in monitor.LATENCY_BOUNDS]  # type: ignore[no-untyped-call]
    for row in rows:
        values = [rank, row["group"], row["operation"], row["memory"]]
        calls.add_metric(values, row["calls"])
        failures.add_metric(values, row["failures"])
        moved.add_metric(values, row["bytes"])
        buckets = zip(bounds, itertools.accumulate(row["latency"]), strict=True)
        latency.add_metric(values, list(buckets), row["seconds"])
    yield from (calls, failures, moved, latency)


def _peers(rows: list[monitor.PeerStats], rank: str) -> "Iterator[Metric]":
    from prometheus_client.core import CounterMetricFamily

    labels = ["rank", "peer", "peer_host"]
    waits = CounterMetricFamily(
        "accl_peer_wait_seconds", "Time spent waiting for a peer.", labels=[*labels, "kind"]
    )
    moved = CounterMetricFamily(
        "accl_peer_bytes", "Bytes of messages with a peer.", labels=[*labels, "direction"]
    )
    reconnects = CounterMetricFamily(
        "accl_peer_reconnects", "TCP connections to a peer that broke.", labels=labels
    )
    saved = CounterMetricFamily(
        "accl_peer_saved_bytes", "Bytes sent that compression kept off the wire.", labels=labels
    )
    for row in rows:
        values = [rank, str(row["rank"]), row["host"]]
        waits.add_metric([*values, "collective"], row["collective_wait_seconds"])
        waits.add_metric([*values, "transfer"], row["transfer_wait_seconds"])
        moved.add_metric([*values, "sent"], row["sent_bytes"])
        moved.add_metric([*values, "received"], row["received_bytes"])
        reconnects.add_metric(values, row["reconnects"])
        saved.add_metric(values, row["saved_bytes"])
    yield from (waits, moved, saved, reconnects)


def port() -> int | None:
    """The port at which this process serves metrics, if it does."""
    return None if _server is None else int(_server.server_port)


def serve_if_asked() -> None:
    """Heeds ACCL_METRICS, once in a process. A job is never ended for the sake of its metrics."""
    global _tried, _server
    host, _, first_port = setting("ACCL_METRICS").rpartition(":")
    with _lock:
        if _tried or not first_port:
            return
        _tried = True
        host = host.strip("[] ") or LOOPBACK
        local_rank, local_size = _place_on_host()
        wanted = int(first_port) + local_rank
        try:
            _server = _listen(host, wanted, local_size)
        except ImportError:
            log("no metrics are served: ACCL_METRICS needs `pip install prometheus-client`")
        except (OSError, UnicodeError) as error:
            log(f"no metrics are served: cannot listen at {host} from port {wanted}: {error}")
        else:
            if port() != wanted:
                log(f"port {wanted} is taken, so this rank's metrics are at port {port()}")


def _place_on_host() -> tuple[int, int]:
    try:
        launch = launcher.detect()
    except Error:
        launch = None
    return (max(launch.local_rank, 0), max(launch.local_size, 1)) if launch else (0, 1)


def _listen(host: str, first_port: int, local_size: int) -> Any:
    from prometheus_client import CollectorRegistry, make_wsgi_app

    from accl._metrics_server import Server

    registry = CollectorRegistry()
    registry.register(Collector())
    # A rank whose port is taken steps over its neighbours', so that theirs stay as expected.
    for candidate in range(first_port, 65536, local_size)[:PORTS_TRIED]:
        try:
            return Server(host, candidate, make_wsgi_app(registry))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise OSError("no port is free")


def _forget_in_child() -> None:
    """A data loader's workers would otherwise keep the port after their rank has died."""
    global _lock, _tried, _server
    if _server is not None:
        _server.socket.close()
    _lock, _tried, _server = threading.Lock(), False, None


os.register_at_fork(after_in_child=_forget_in_child)
