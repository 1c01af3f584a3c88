"""Record graph documents with cudnn-frontend and, on a GPU, what cuDNN computes for them.

With neither --gpu nor --target, only the documents are written. results.json says how each case ended.
"""

import argparse
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

from tools.recorder.cases import CORPUS, SWEEP
from tools.recorder.record import record


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.recorder", description=__doc__)
    parser.add_argument("folder", type=Path, help="where the files go")
    parser.add_argument("names", nargs="*", help="the cases to record (default: all)")
    parser.add_argument("--sweep", action="store_true", help="record the sweep of lone nodes, not the corpus")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    device = parser.add_mutually_exclusive_group()
    device.add_argument("--gpu", action="store_true", help="run each case, and record its inputs and outputs")
    device.add_argument("--target", type=Path, help="compile each plan for this device profile; needs no GPU")
    args = parser.parse_intermixed_args()
    cases = SWEEP if args.sweep else CORPUS
    if unknown := [name for name in args.names if name not in cases]:
        parser.error(f"no such case: {', '.join(unknown)}")
    args.folder.mkdir(parents=True, exist_ok=True)

    def record_apart(name: str) -> dict[str, str]:
        """A process for each case, so that one that cuDNN does not survive leaves the rest alone."""
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                return {"cudnn": process.submit(record, name, cases[name], args.folder, args.gpu, args.target).result()}
            except Exception as error:
                return {"error": f"{type(error).__name__}: {' '.join(str(error).split())}"[:600]}

    names = args.names or list(cases)
    with ThreadPoolExecutor(args.jobs) as threads:
        results = dict(zip(names, threads.map(record_apart, names), strict=True))
    (args.folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    failures = {name: result["error"] for name, result in results.items() if "error" in result}
    for name, error in failures.items():
        print(name, error[:190])
    print(len(results) - len(failures), "of", len(results), "recorded")


if __name__ == "__main__":
    main()
