"""graphjson run --check --engine all"""

from dataclasses import replace

from graphjson._arrays.rounding import Arrays
from graphjson._backends.cudnn.compiler.pinning import candidates
from graphjson._backends.cudnn.frontend.libraries import CudaError
from graphjson._backends.cudnn.launch.device import open_device
from graphjson._backends.interface import Options
from graphjson._cli import CLEAN, FINDINGS, counted, remark
from graphjson._debug.trial import Judging, run_trial
from graphjson._diagnostics import printable
from graphjson._ir import Graph


def check_every_engine(graph: Graph, inputs: Arrays, judging: Judging) -> int:
    """Prints a verdict for each engine that cuDNN offers. One that does not build is no failure, unless none does."""
    with open_device() as device:
        engines = candidates(graph, device.target)
    remark(f"backend: cudnn on {device.target.name}, which offers {counted(len(engines), 'engine')}")
    verdicts = []
    for engine in engines:
        trial = run_trial(graph, inputs, Options(engine=engine), judging)
        if trial.has_spoilt_the_gpu():
            raise CudaError(f"{engine} crashed on the GPU, so no more engines can be checked: {trial.failure}")
        if trial.refusal:
            lines = [f"does not build: {trial.refusal.findings[0].message}"]
        elif trial.failure:
            lines = [f"FAILED to launch: {trial.failure}"]
        else:
            result = replace(trial.verdict(), departures=())
            lines = ["matches"] if result else [result.status.upper(), *str(result).split("\n")]
        verdicts += [] if trial.refusal else [bool(trial.result)]
        print(f"{engine}: " + "\n  ".join(map(printable, [*lines, *trial.known_bugs])), flush=True)
    print(f"{sum(verdicts)} of the {counted(len(verdicts), 'engine')} that built gave the right outputs")
    return CLEAN if verdicts and all(verdicts) else FINDINGS
