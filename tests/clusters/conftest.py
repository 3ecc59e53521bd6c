"""Hosts that are network namespaces. They have no route out, so nothing in them can reach another machine."""

import contextlib
import os
import shutil
import signal
import subprocess
import uuid

import pytest


def ip(*args):
    return subprocess.run(["ip", *args], check=True, capture_output=True, text=True).stdout


class Host:
    def __init__(self, address):
        self.space, self.address = f"hypdist-{uuid.uuid4().hex[:8]}", address

    def command(self, *command):
        """Its name is its address, which is how Gloo finds the interface to listen on."""
        named = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', self.address]
        return ["ip", "netns", "exec", self.space, *named, *map(str, command)]

    def cut_off(self):
        ip("-n", self.space, "link", "set", "wire", "down")


@contextlib.contextmanager
def linked_hosts():
    if not (shutil.which("ip") and shutil.which("unshare")):
        pytest.skip("needs iproute2 and unshare")
    hosts = Host("192.0.2.1"), Host("192.0.2.2")
    with contextlib.ExitStack() as stack:
        for host in hosts:
            if subprocess.run(["ip", "netns", "add", host.space], capture_output=True).returncode:
                pytest.skip("may not make network namespaces")
            stack.callback(ip, "netns", "delete", host.space)
            stack.callback(end_processes, host)
        ip(
            "-n",
            hosts[0].space,
            "link",
            "add",
            "wire",
            "type",
            "veth",
            "peer",
            "wire",
            "netns",
            hosts[1].space,
        )
        for host in hosts:
            ip("-n", host.space, "address", "add", f"{host.address}/24", "dev", "wire")
            for device in ("lo", "wire"):
                ip("-n", host.space, "link", "set", device, "up")
        yield hosts


def end_processes(host):
    """All that are in its namespace were started by the test."""
    for pid in ip("netns", "pids", host.space).split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)


@pytest.fixture
def hosts():
    with linked_hosts() as both:
        yield both


@pytest.fixture(scope="module")
def host():
    with linked_hosts() as (one, _):
        yield one
