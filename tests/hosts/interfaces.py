"""Adds to emulated hosts the interfaces that real ones have beside the right one."""


def add_docker(network):
    for host in (0, 1):
        network.add_dead_end(host, "docker0", "198.19.0.1/24")


def add_vpn(network):
    for host in (0, 1):
        network.add_dead_end(host, "tun0", f"198.19.1.{host + 1}/24")


def add_down_interface(network):
    for host in (0, 1):
        network.add_dead_end(host, "eth1", f"198.19.2.{host + 1}/24", "down")


def add_ipv6(network):
    for host in (0, 1):
        network.ip(host, f"address add 2001:db8::{host + 1}/64 dev eth0 nodad")
