"""graphjson doctor"""

import argparse

from graphjson._backends.cudnn.frontend import libraries
from graphjson._cli import CLEAN, FINDINGS, remark, say
from graphjson._cli.installation import require_gpu, states
from graphjson._cli.paths import check_output
from graphjson._os.files import write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--save-profile", metavar="FILE", help="describe this machine's GPU, for --target FILE")
    parser.add_argument("--self-test", action="store_true", help="check a few graphs on the GPU against the reference")


def main(arguments: argparse.Namespace) -> int:
    check_output(arguments.save_profile, "JSON", (".json", ".txt"))
    with libraries.not_fetching():
        for subject, state in states():
            say(f"{subject:<24}{state}")
    if arguments.save_profile is not None:
        require_gpu("there is no profile to save")
        from graphjson._backends.cudnn.launch.device import open_device

        with open_device() as device:
            write_atomically(arguments.save_profile, device.profile().encode())
        remark(f"saved the profile of {device.target.name} as {arguments.save_profile}")
    if arguments.self_test:
        require_gpu("the self-test cannot run")
        return _self_test()
    return CLEAN


def _self_test() -> int:
    from graphjson._debug.self_test import NAMES, self_test

    def print_row(name: str, status: str, seconds: str, detail: str) -> None:
        say(f"{name:<{max(map(len, NAMES))}}  {status:<7}  {seconds:>7}  {detail}")

    print()
    print_row("graph", "result", "seconds", "largest error, or cause")
    statuses = set()
    for name, status, seconds, detail in self_test():
        print_row(name, status, f"{seconds:.1f}", detail)
        statuses.add(status)
    return CLEAN if "passed" in statuses and "FAILED" not in statuses else FINDINGS
