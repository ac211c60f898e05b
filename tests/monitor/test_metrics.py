"""ACCL_METRICS serves Prometheus metrics, and the dashboard asks only for those."""

import contextlib
import json
import os
import re
import socket
import struct
import sys
import threading
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import accl
from accl import metrics
from ranks import Ranks
from watching import begin, join, printed_by, reduce, until

DASHBOARD = Path(__file__).parents[2] / "docs" / "grafana.json"
ODD_NAME = 'a "b"\\\n{é}'


@contextlib.contextmanager
def ports_with_the_second_taken():
    """The first of four ports in a row."""
    for first in range(10000 + os.getpid() % 2000 * 4, 20000, 4):
        with contextlib.ExitStack() as stack:
            try:
                held = [socket.create_server(("127.0.0.1", first + step)) for step in range(4)]
            except OSError:
                continue
            for step in (0, 2, 3):
                held[step].close()
            stack.enter_context(held[1])
            yield first
            return


def scrape(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=30) as answer:
        families = text_string_to_metric_families(answer.read().decode())
    return [sample for family in families for sample in family.samples]


def value_of(samples, name, **labels):
    (found,) = [s for s in samples if s.name == name and s.labels.items() >= labels.items()]
    return found.value


def address(me):
    return metrics._server.server_address


def use_groups(me, names):
    for name in names:
        with me.state["comm"].split(0, name=name) as comm:
            comm.all_reduce(np.ones(2, "int8"))


@pytest.fixture(scope="module")
def served():
    with ports_with_the_second_taken() as first, Ranks(2, {"ACCL_METRICS": str(first)}) as ranks:
        outcomes = ranks.attempt(join)
        ranks.run(use_groups, [ODD_NAME])
        ranks.run(begin, on=[0])
        stuck = scrape(first)
        ranks.run(reduce, on=[1])
        ranks.run(reduce)
        yield ranks, first, outcomes, stuck


def test_each_rank_serves_on_loopback_and_steps_over_a_taken_port(served):
    ranks, first, outcomes, _ = served
    assert ranks.run(address) == [("127.0.0.1", first), ("127.0.0.1", first + 3)]
    warning = f"port {first + 1} is taken, so this rank's metrics are at port {first + 3}"
    assert [outcome.stderr for outcome in outcomes] == ["", f"ACCL warning: {warning}\n"]
    assert value_of(scrape(first + 3), "accl_open_groups", rank="1") == 1


def test_the_metrics_say_what_happened(served):
    _, first, _, stuck = served
    assert value_of(stuck, "accl_oldest_call_seconds") > 0.3
    samples = scrape(first)
    world = {"rank": "0", "group": "world", "operation": "all_reduce", "memory": "host"}
    assert value_of(samples, "accl_oldest_call_seconds") == 0
    assert value_of(samples, "accl_calls_total", **world) == 3
    assert value_of(samples, "accl_bytes_total", **world) == 48
    assert value_of(samples, "accl_bytes_total", group=ODD_NAME) == 2
    assert value_of(samples, "accl_call_duration_seconds_bucket", le="+Inf", **world) == 3
    assert value_of(samples, "accl_call_duration_seconds_bucket", le="0.262144", **world) < 3
    assert value_of(samples, "accl_peer_wait_seconds_total", peer="1", kind="collective") > 0.25


def test_the_dashboard_names_only_metrics_and_labels_that_are_served(served):
    labels = {sample.name: {*sample.labels, "job"} for sample in scrape(served[1])}
    dashboard = json.loads(DASHBOARD.read_text())
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    queries = [(target["expr"], target["legendFormat"]) for target in targets]
    queries += [(v["query"], "") for v in dashboard["templating"]["list"] if v["type"] == "query"]
    shown = set()
    for query, legend in queries:
        names = set(re.findall(r"(\w+)\{", query))
        assert names and names <= labels.keys(), query
        used = re.findall(r"(\w+)=~?\"", query) + re.findall(r"\{\{(\w+)}}", legend)
        used += re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        assert all(set(used) <= labels[name] for name in names), query
        shown |= names
    assert labels.keys() - shown == {"accl_call_duration_seconds_count"}


def test_series_stay_few_and_never_fall_as_groups_come_and_go(served):
    ranks, first, _, _ = served
    ranks.run(use_groups, [str(number) for number in range(100)])
    before = scrape(first)
    ranks.run(use_groups, [str(number) for number in range(100, 1000)])
    after = scrape(first)
    assert [sample[:2] for sample in after] == [sample[:2] for sample in before]
    assert all(new.value >= old.value for old, new in zip(before, after, strict=True))
    assert len({sample.labels.get("group") for sample in after} - {None}) == 65
    assert value_of(after, "accl_calls_total", group="(other)") == 1000 - 62


def is_answering(me):
    return any("process_request" in thread.name for thread in threading.enumerate())


def test_a_caller_that_hangs_up_leaves_nothing_in_the_job_s_output(served):
    ranks, first, _, _ = served
    before = printed_by(ranks, 0)
    with socket.create_connection(("127.0.0.1", first)) as caller:
        caller.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        assert scrape(first)  # So the caller has been taken, and delays nobody.
    until(lambda: ranks.run(is_answering, on=[0]) == [False])
    assert printed_by(ranks, 0) == before


def child_holds_the_port(me):
    listening = metrics._server.fileno()
    if (child := os.fork()) == 0:
        os._exit(int(Path(f"/proc/self/fd/{listening}").exists()))
    return os.waitpid(child, 0)[1] != 0


def test_a_forked_child_lets_go_of_the_port(served):
    ranks, first, _, _ = served
    assert ranks.run(child_holds_the_port, on=[0]) == [False]
    assert scrape(first)


def join_without_the_client(me):
    os.environ["ACCL_METRICS"] = "nine thousand"
    with pytest.raises(accl.InvalidArgumentError, match=r"ACCL_METRICS=nine thousand .* HOST:PORT"):
        join(me)
    os.environ["ACCL_METRICS"] = "127.0.0.1:9700"
    for name in [name for name in sys.modules if name.startswith("prometheus_client")]:
        del sys.modules[name]
    sys.modules["prometheus_client"] = None
    join(me)
    return metrics.port()


def test_a_bad_value_is_an_error_but_a_missing_package_only_a_warning():
    with Ranks(1) as ranks:
        (outcome,) = ranks.attempt(join_without_the_client)
    assert outcome.ok and outcome.value is None, outcome
    assert "pip install prometheus-client" in outcome.stderr
