"""Throwaway hosts in network namespaces, and ways to wire them up and to break them."""

import json
import os
import subprocess
import uuid
from pathlib import Path

TOOL = Path(__file__).parents[2] / "tools" / "test-hosts"


def _run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, **options)
    if done.returncode != 0:
        raise OSError(f"{' '.join(map(str, command))}: {done.stderr}")
    return done.stdout


class Network:
    """Host i has eth0, with 198.18.0.(i+1), on a bridge. Nothing leads out of it."""

    def __init__(self, count, rate="20gbit", flow_rate=None):
        self.hosts = range(count)
        self._prefix = f"accl_{uuid.uuid4().hex[:8]}_"
        try:
            self._tool("up", str(count), rate, *([flow_rate] if flow_rate else []))
        except BaseException:
            self.close()
            raise

    def namespace(self, host):
        return f"{self._prefix}{host}"

    def prefix(self, host):
        return ["ip", "netns", "exec", self.namespace(host)]

    def ip(self, host, *commands):
        return _run("ip", "-n", self.namespace(host), "-batch", "-", input="\n".join(commands))

    def add_cable(self, name, subnet):
        """A second card on hosts 0 and 1, with 198.18.`subnet`.(i+1)."""
        self.ip(0, f"link add {name} type veth peer name {name} netns {self.namespace(1)}")
        for host in (0, 1):
            address = f"198.18.{subnet}.{host + 1}/24"
            self.ip(host, f"address add {address} dev {name}", f"link set {name} up")

    def add_dead_end(self, host, name, address, state="up"):
        """An interface that swallows whatever it is given."""
        far = f"{name}-{host}"
        self.ip("switch", f"link add {far} up type veth peer {name} netns {self.namespace(host)}")
        self.ip(host, f"address add {address} dev {name}", f"link set {name} arp off {state}")

    def add_nat(self, host, forwards=None):
        """Puts the host, as 198.19.0.2, behind a router that has its address.

        `forwards` maps the outer TCP ports that lead in to inner ones.
        """
        self._tool("nat", str(host), *(f"{a}:{b}" for a, b in (forwards or {}).items()))

    def add_delay(self, host, milliseconds, percent_lost):
        """For each way of the host's cable."""
        self._tool("delay", str(host), str(milliseconds), str(percent_lost))

    def filter(self, host, *rules):
        """Replaces the nftables rules for what the host receives."""
        lines = ["flush ruleset", "table inet test {", "chain input {"]
        lines += ["type filter hook input priority 0", "iifname lo accept", *rules, "}", "}", ""]
        _run(*self.prefix(host), "nft", "-f", "-", input="\n".join(lines))

    def rules(self, host):
        return _run(*self.prefix(host), "nft", "list", "ruleset")

    def set_cut(self, host, cut):
        """Takes the host's port off the bridge. It keeps its carrier, so neither side is told."""
        self.ip("switch", f"link set port{host} {'nomaster' if cut else 'master switch'}")

    def sent_bytes(self, host, interface="eth0"):
        shown = _run("ip", "-n", self.namespace(host), "-json", "-stats", "link", "show", interface)
        return json.loads(shown)[0]["stats64"]["tx"]["bytes"]

    def sockets(self, host, state):
        """The host's TCP sockets in that state, as (own address, own port, peer's address)."""
        rows = _run(*self.prefix(host), "ss", "-Htn", "state", state).splitlines()
        ends = [[end.rsplit(":", 1) for end in row.split()[2:4]] for row in rows]
        return [(own[0], int(own[1]), peer[0]) for own, peer in ends]

    def ports(self, host):
        return [port for _, port, _ in self.sockets(host, "listening")]

    def calls_made(self, host):
        """The address that each connection which the host opened leads to."""
        ports = self.ports(host)
        return [peer for _, port, peer in self.sockets(host, "established") if port not in ports]

    def close(self):
        self._tool("down")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def _tool(self, *arguments):
        _run(TOOL, *arguments, env={**os.environ, "TEST_HOSTS_PREFIX": self._prefix})
