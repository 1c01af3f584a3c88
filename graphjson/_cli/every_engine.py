"""graphjson run --check --engine all"""

from collections.abc import Callable

from graphjson._backends.cudnn.compiler.pinning import candidates
from graphjson._backends.cudnn.frontend.libraries import CudaError
from graphjson._backends.cudnn.launch.device import open_device
from graphjson._backends.cudnn.launch.session import start
from graphjson._backends.interface import Options
from graphjson._checking import CheckResult
from graphjson._cli import CLEAN, FINDINGS, counted, remark
from graphjson._diagnostics import printable
from graphjson._ir import Graph
from graphjson._runtime.errors import RunError
from graphjson._runtime.rounding import Arrays
from graphjson._values.comparison import poisoned


def check_every_engine(graph: Graph, inputs: Arrays, judge: Callable[[Arrays], CheckResult]) -> int:
    """Prints a verdict for each engine that cuDNN offers. One that does not build is no failure, unless none does."""
    with open_device() as device:
        engines = candidates(graph, device.target)
    remark(f"backend: cudnn on {device.target.name}, which offers {counted(len(engines), 'engine')}")
    given, verdicts = poisoned(graph, inputs), list[bool]()
    for engine in engines:
        try:
            with start(graph, Options(engine=engine)) as session:
                outputs, bugs = session.run(given, poison=True), session.known_bugs()
        except RunError as error:
            print(printable(f"{engine}: does not build: {error.findings[0].message}"), flush=True)
            continue
        except CudaError as error:
            with device:
                if device.has_faulted():
                    raise CudaError(
                        f"{engine} crashed on the GPU, so no more engines can be checked: {error}"
                    ) from None
            print(printable(f"{engine}: FAILED to launch: {error}"), flush=True)
            verdicts.append(False)
            continue
        result = judge(outputs)
        verdicts.append(result.matches)
        details = [] if result.matches else str(result).split("\n")
        print(
            f"{engine}: {'matches' if result.matches else result.status.upper()}",
            *details,
            *bugs,
            sep="\n  ",
            flush=True,
        )
    print(f"{sum(verdicts)} of the {counted(len(verdicts), 'engine')} that built gave the right outputs")
    return CLEAN if verdicts and all(verdicts) else FINDINGS
