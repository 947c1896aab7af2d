"""Two machines of the tests' own: network namespaces joined by a veth pair, with no way out of them."""

import contextlib
import json
import shutil
import subprocess

import pytest

DEVICE = "wire"


class Host:
    """The namespace has no name, and lasts as long as a process that ends with the tests."""

    def __init__(self, stack, number):
        self.ip, self.ip6 = f"10.77.0.{number}", f"fd77::{number}"
        # The mount is private to the holder, and shows that a rank's process will be allowed its own.
        command = ["unshare", "--net", "--mount", "sh", "-c", "mount -t sysfs sysfs /sys && echo && exec cat"]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.holder = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        if not self.holder.stdout.readline():
            pytest.skip(f"can't make a network namespace: {self.holder.stderr.read().strip()}")
        self.prefix = ["nsenter", f"--net=/proc/{self.holder.pid}/ns/net"]

    def run(self, command):
        return subprocess.run([*self.prefix, *command.split()], check=True, capture_output=True, text=True).stdout

    @contextlib.contextmanager
    def altered(self, do, undo):
        try:
            self.run(do)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"this kernel refuses `{do}`: {error.stderr.strip()}")
        try:
            yield
        finally:
            self.run(undo)

    def cut_off(self, other):
        """Frames for the other host go to a card that does not exist, so they vanish without an error."""
        entry = f"{other.ip} dev {DEVICE}"
        return self.altered(f"ip neigh replace {entry} lladdr 02:00:00:00:00:99", f"ip neigh del {entry}")

    def congested(self):
        """A slow link with a short queue, which drops whatever overflows. Unlike netem, most kernels have it."""
        queue = f"dev {DEVICE} root"
        return self.altered(f"tc qdisc add {queue} tbf rate 100mbit burst 6k limit 12k", f"tc qdisc del {queue}")

    def packets_dropped(self):
        return json.loads(self.run(f"tc -s -j qdisc show dev {DEVICE}"))[0]["drops"]

    def listening(self):
        """The local address of each listening TCP socket."""
        return {line.split()[3] for line in self.run("ss -Hltn").splitlines()}


@contextlib.contextmanager
def two_hosts():
    if missing := [tool for tool in ("unshare", "nsenter", "ip", "tc", "ss") if not shutil.which(tool)]:
        pytest.skip(f"network namespaces need {missing}, from util-linux and iproute2")
    with contextlib.ExitStack() as stack:
        hosts = one, other = Host(stack, 1), Host(stack, 2)
        try:
            one.run(f"ip link add name {DEVICE} type veth peer name {DEVICE} netns {other.holder.pid}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"can't join network namespaces: {error.stderr.strip()}")
        for host in hosts:
            host.run(f"ip address add {host.ip}/24 dev {DEVICE}")
            with contextlib.suppress(subprocess.CalledProcessError):
                host.run(f"ip address add {host.ip6}/64 dev {DEVICE} nodad")
            host.run(f"ip link set {DEVICE} up")
            host.run("ip link set lo up")
        yield hosts
