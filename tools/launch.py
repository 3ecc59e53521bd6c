"""Starts a hypdist command or a recipe as N processes on this machine, joined over loopback.

    python tools/launch.py 2 hypdist train train.tsv --out runs/two --simulate 2
    python tools/launch.py 2 python recipes/icd10.py --out runs/icd10 --simulate 1

SIGTERM and Ctrl-C are passed on. The status is that of the first process to fail, or 0.
"""

from __future__ import annotations

import argparse
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(count: int, command: Sequence[Any], **options: Any) -> list[subprocess.Popen[Any]]:
    """Each process gets a session of its own, so that a terminal's Ctrl-C reaches it only once."""
    joining = ["--coordinator", f"127.0.0.1:{free_port()}", "--num-processes", str(count)]
    return [
        subprocess.Popen([*command, *joining, "--process-id", str(index)], start_new_session=True, **options)
        for index in range(count)
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("count", type=int, metavar="N")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if args.count < 1 or not args.command:
        parser.error("give a positive N, then a command")
    try:
        processes = start(args.count, args.command)
    except OSError as error:
        parser.error(f"cannot start {args.command[0]}: {error.strerror}")

    def pass_on(number: int, _: Any) -> None:
        for process in processes:
            process.send_signal(signal.SIGINT if number == signal.SIGINT else signal.SIGTERM)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, pass_on)
    failure = 0
    while True:
        codes = [process.poll() for process in processes]
        failure = failure or next(filter(None, codes), 0)
        if None not in codes:
            return 128 - failure if failure < 0 else failure
        time.sleep(0.1)


if __name__ == "__main__":
    sys.exit(main())
