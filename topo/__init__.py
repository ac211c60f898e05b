"""Finds out how a machine joins its GPUs, CPUs and NICs."""

from accl.topo.discovery import discover
from accl.topo.files import load
from accl.topo.machine import Gpu, Link, Machine, Nic, NumaNode
from accl.topo.setting import core_setting

__all__ = ["Gpu", "Link", "Machine", "Nic", "NumaNode", "core_setting", "discover", "load"]
