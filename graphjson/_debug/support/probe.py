"""Gets one cuDNN's answers on graphs, with no GPU: worker processes compile each for a device profile."""

import contextlib
import json
import math
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from queue import SimpleQueue
from typing import Any, NamedTuple

from graphjson._backends.cudnn.frontend.libraries import OLDEST_CUDNN, likely_cause, require_driver
from graphjson._backends.cudnn.frontend.targets import read_profile
from graphjson._backends.cudnn.storage.cache import Cache, own_source
from graphjson._backends.errors import InstallationError
from graphjson._debug.ask import WORKER_BYTES, Answer, ask, call_fetching, new_worker
from graphjson._debug.support import worker as calls
from graphjson._debug.support.releases import CudnnRelease, find_release
from graphjson._diagnostics.rules import backends
from graphjson._ir import Graph
from graphjson._os.host import host_cores, host_memory
from graphjson._os.isolation import Crash, Worker
from graphjson._os.progress import progress
from graphjson._serde.writer import serialize
from graphjson._verify.known_bugs import Version, dotted


class Answers(NamedTuple):
    cudnn: str
    #: By graph, and then by target.
    rows: list[list[Answer]]
    cuda: str | None = None
    nvrtc: str | None = None


class TooOld(InstallationError):
    """The cuDNN whose version is the one argument cannot be asked."""


def ask_oldest(graphs: Sequence[Graph], targets: Sequence[str], cuda: str) -> Answers:
    require_driver()  # before anything is fetched
    return ask_cudnn(graphs, targets, find_release(dotted(OLDEST_CUDNN[:2]), cuda if cuda.startswith("12") else ""))


def version_of(release: CudnnRelease) -> Version:
    """Needs neither a driver nor an extra."""
    if release.too_old:
        return release.too_old
    with new_worker(release.folder, release.cuda) as worker, _blaming(release):
        return call_fetching(worker, calls.identify_cudnn)[0]


def ask_cudnn(graphs: Sequence[Graph], targets: Sequence[str], release: CudnnRelease) -> Answers:
    """Asks a cuDNN about resolved graphs, unless the cache has the answer.

    Raises:
        InstallationError: cuDNN cannot be asked. It is a TooOld if its version is the cause.
        ProfileError: A target is unusable.
    """
    if release.too_old:
        raise TooOld(release.too_old)
    if sys.platform == "win32":
        raise InstallationError("asking cuDNN needs Linux")
    require_driver()
    profiles = {target: read_profile(target).text for target in targets}
    documents = [json.dumps(serialize(graph)) if graph.nodes else "" for graph in graphs]
    count = min(host_cores(), len(graphs) * len(targets), host_memory() * 3 // 4 // WORKER_BYTES)
    workers = [new_worker(release.folder, release.cuda) for _ in range(max(1, count))]
    idle: SimpleQueue[Worker] = SimpleQueue()
    for worker in workers:
        idle.put(worker)
    cache, threads = Cache.of_user("verdicts"), ThreadPoolExecutor(len(workers))

    def key(question: tuple[str, str]) -> str:
        return repr((own_source(), libraries, profiles[question[1]], question[0]))

    def examine(question: tuple[str, str]) -> Answer:
        worker = idle.get()
        try:
            answer, is_final = _examine(*question, worker)
        finally:
            idle.put(worker)
        if cache and is_final:
            cache.write(key(question), json.dumps(asdict(answer)).encode(), trim=False)
        return answer

    try:
        with _blaming(release):
            version, cuda = call_fetching(workers[0], calls.identify_cudnn)
        if version < OLDEST_CUDNN:
            raise TooOld(version)
        if release.cuda and not release.cuda.startswith(str(cuda)):
            if (twin := find_release(dotted(version), release.cuda)) == release:
                raise InstallationError(f"the cuDNN in {release.folder} is for CUDA {cuda}{likely_cause()}")
            return ask_cudnn(graphs, targets, twin)
        libraries = _load(workers[0], release)
        for target in profiles:
            workers[0].call(calls.check_target, target)
        questions = dict.fromkeys((document, target) for document in documents for target in targets)
        answers = {question: found for question in questions if (found := _cached(cache, key(question)))}
        if missing := [question for question in questions if question not in answers]:
            with progress(f"cuDNN {libraries['cuDNN']}", len(missing), "verdict") as bar:
                for question, answer in zip(missing, threads.map(examine, missing), strict=True):
                    answers[question] = answer
                    bar.update()
            with contextlib.suppress(OSError):
                if cache:
                    cache.trim()
    except Crash as crash:
        raise InstallationError(f"the process that loads cuDNN {crash}") from None
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.stop()
    rows = [[answers[document, target] for target in targets] for document in documents]
    return Answers(libraries["cuDNN"], rows, libraries["CUDA"], libraries["NVRTC"])


@contextlib.contextmanager
def _blaming(release: CudnnRelease) -> Iterator[None]:
    try:
        yield
    except (InstallationError, Crash) as error:
        cause = f"the process that loads cuDNN {error}" if isinstance(error, Crash) else str(error)
        raise InstallationError(f"with the cuDNN in {release.folder}: {cause}" if release.folder else cause) from None


def _load(worker: Worker, release: CudnnRelease) -> dict[str, Any]:
    """Describes the installation, once it is sure that the right cuDNN will answer."""
    with _blaming(release):
        libraries, loaded = call_fetching(worker, calls.describe_libraries)
    folder = release.folder
    if folder and (strangers := set(loaded) - {str(library.resolve().parent) for library in folder.glob("libcudnn*")}):
        raise InstallationError(f"the cuDNN in {folder} is incomplete: the loader took parts from {min(strangers)}")
    return libraries


def _cached(cache: Cache | None, key: str) -> Answer | None:
    with contextlib.suppress(ValueError, TypeError, KeyError):
        if data := cache and cache.read(key):
            fields = json.loads(data)
            return Answer(**fields | {"path": tuple(fields["path"])})
    return None


def _examine(document: str, target: str, worker: Worker) -> tuple[Answer, bool]:
    """Returns the answer, and whether to cache it. A crash may be due to the machine, so it is tried again."""
    if not document:
        return Answer("unknown", reason="the graph has no nodes"), False
    answer = ask(worker, document, target)
    if answer.status == "unknown" and answer.is_explained:
        return answer, True  # compiling the graph for `run` would crash in the same way
    is_final = not answer.crash
    if answer.code == backends.CUDNN_REFUSES.code and not answer.is_explained and answer.node is not None:
        answer = _with_nearby(answer, document, target, worker)
    if is_final:  # otherwise the limit stays, since compiling the graph for `run` may meet the same fate
        worker.cpu_seconds = math.inf  # a large graph may be split into many plans
    try:
        run = worker.call(calls.as_run, document, target, answer.engine)
    except Crash as crash:
        run, is_final = Answer("unknown", reason=f"the process that compiled it {crash}"), False
    if answer.code in (backends.CUDNN_REFUSES.code, backends.CUDNN_CRASHES.code):
        answer = _with_python_engine(answer, document, target, worker)
    return _combined(answer, run), is_final


def _with_python_engine(answer: Answer, document: str, target: str, worker: Worker) -> Answer:
    with contextlib.suppress(Crash):
        if name := worker.call(calls.python_engine, document, target):
            claim = f"cudnn.pygraph would still take it, with the frontend's Python engine {name}"
            return replace(
                answer, python_engine=name, reason=f"{answer.reason}; {claim}", help=f"{answer.help} {claim}."
            )
    return answer


def _with_nearby(answer: Answer, document: str, target: str, worker: Worker) -> Answer:
    with contextlib.suppress(Crash):  # cuDNN's own reason then stands alone
        if change := worker.call(calls.nearby, document, target, answer.node):
            reason = f"{change}. cuDNN's own reason: {answer.reason}"
            message = answer.message.removesuffix(answer.reason) + reason
            return replace(answer, reason=reason, message=message, help="Make that change, if the model allows it.")
    return answer


def _combined(written: Answer, run: Answer) -> Answer:
    """Adds to cuDNN's answer on the graph as written whether graphjson can run it."""
    if written.status == "builds":
        if not run.reason:
            return written
        rule = backends.COMPILED_BUT_NOT_RUN
        message = f"cuDNN compiles the graph, but graphjson does not run it: {run.reason}"
        return replace(written, reason=message, code=rule.code, message=message, help=rule.help)
    if run.status == "split":
        help = f"{written.help} graphjson can run it on this GPU; `graphjson compile` shows how."
        return replace(written, status="split", engine=run.engine, workspace=run.workspace, help=help)
    if run.status == "unknown":
        return replace(written, help=f"{written.help} Whether graphjson can run it is not known: {run.reason}.")
    news = "" if written.is_explained or run.reason.rpartition(": ")[2] in written.message else f": {run.reason}"
    return replace(written, help=f"{written.help} graphjson cannot run it on this GPU either{news}.")
