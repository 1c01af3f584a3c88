"""The entry point. It imports next to nothing until the process is ready for Ctrl-C."""

import atexit
import gc
import os
import signal
import sys

COMMANDS = {
    "capture": "Run a PyTorch program unchanged, and save its graphs and its first wrong call.",
    "validate": "Report every error in documents; needs no GPU.",
    "fmt": "Lay documents out for review, keeping their JSON value.",
    "run": "Execute a document on cuDNN or on the NumPy reference.",
    "compare": "Compare outputs from anywhere with the reference, or with each other; needs no GPU.",
    "reduce": "Shrink a graph and its inputs together while they still fail.",
    "repro": "Write a script that reproduces a failure without graphjson.",
    "support": "Say which GPUs and versions of cuDNN build documents; needs no GPU.",
    "compile": "Build a document's plans ahead of time.",
    "bench": "Time a document on the GPU.",
    "upgrade": "Write a legacy document, a built one or a plan blob as format 2.0.",
    "extract": "Extract every distinct graph from a log.",
    "show": "List or draw a graph.",
    "diff": "Compare the meaning of two graphs.",
    "schema": "Print the JSON Schema of format 2.0.",
    "explain": "Print a rule's page.",
    "doctor": "Say what is installed and what is missing.",
}


def main(argv: list[str] | None = None) -> int:
    """Runs a command. With no `argv`, the process is graphjson's own, so this sets up its signals and streams too."""
    if argv is None:
        _stop_at_signals()
        gc.disable()
        from graphjson._cli.streams import replace_standard_streams

        replace_standard_streams()
        atexit.register(_skip_last_collections)
    from graphjson._cli.dispatch import dispatch

    if argv is None:
        return dispatch(COMMANDS, sys.argv[1:], when_imported=_start_collecting)
    return dispatch(COMMANDS, argv)


def _start_collecting() -> None:
    """Imports leave little garbage, so what they made goes to the oldest generation without being scanned."""
    gc.freeze()
    gc.unfreeze()
    gc.enable()


def _skip_last_collections() -> None:
    """They scan every module, and take a tenth of a short run. cuDNN's binding reports leaks without them."""
    if "cudnn" not in sys.modules:
        gc.freeze()


def _stop_at_signals() -> None:
    """Lets the kernel end the process at Ctrl-C, since a handler in Python would wait for a native call to return.

    Workers die with their parent, and code that has something to clean up uses `_os.stopping`.
    """
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if os.getpid() == 1:  # the kernel does not end a container's first process
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: sys.exit(128 + number))
