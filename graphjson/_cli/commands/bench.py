"""graphjson bench"""

import argparse

from graphjson._arrays.cost import operations, traffic
from graphjson._backends.cudnn.compiler.program import CudnnStep
from graphjson._backends.cudnn.provider import CudnnProvider
from graphjson._backends.interface import Options
from graphjson._cli import CLEAN, UsageError, remark, say
from graphjson._cli.execution import runnable
from graphjson._cli.options import add_document, add_tune
from graphjson._inputs.random_inputs import random_inputs
from graphjson._reference import with_derived
from graphjson._show.listing import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_document(parser)
    add_tune(parser)


def main(arguments: argparse.Namespace) -> int:
    with runnable(arguments.document) as (graph, _):
        provider = CudnnProvider()
        if not graph.outputs:
            raise UsageError("the graph has no outputs, so there is nothing to time")
        inputs = random_inputs(graph, {}, agreeing=False, remark=remark)
        with provider.start(graph, Options(tune=arguments.tune, log=remark)) as session:
            remark(*session.report()[1:])  # the table names the device
            with session.device, session.prepare(inputs, {}) as buffers:
                seconds = session.executable.seconds(buffers.arguments)
            program, failure = session.program, session.executable.replay_failure
        arrays = with_derived(graph, inputs)
        engines = [step.plan.engine if isinstance(step, CudnnStep) else "generated kernel" for step in program.steps]
        arithmetic = operations(graph, arrays)
        rows = [
            ("device", session.device.target.name),
            ("time", f"{seconds * 1e6:,.1f} µs"),
            ("TFLOP/s", f"{arithmetic / seconds / 1e12:.4g}" if arithmetic else "not counted for these nodes"),
            ("GB/s", f"{traffic(graph, arrays) / seconds / 1e9:,.1f}"),
            ("workspace", f"{program.workspace_size:,} bytes"),
            ("replay", f"no: {failure}" if failure else "as a CUDA graph"),
            ("engine", ", ".join(dict.fromkeys(engines))),
        ]
    say(*table(rows))
    return CLEAN
