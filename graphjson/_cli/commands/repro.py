"""graphjson repro"""

import argparse
from functools import partial

from graphjson._backends.cudnn.frontend.libraries import missing_gpu
from graphjson._cli import CLEAN, remark, say
from graphjson._cli.bug_reports import read_dump, require_folder, require_nodes
from graphjson._cli.execution import runnable
from graphjson._cli.options import add_document, add_engine, add_inputs, add_output, add_seed
from graphjson._cli.reproducer import FILE_NAMES, PROFILE, TORCH_SCRIPT, Reproducer
from graphjson._debug.repro.torch_script import pytorch_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_document(parser)
    add_inputs(parser)
    add_seed(parser)
    add_output(parser, "DIR", "the folder for repro.py, its data and a README")
    add_engine(parser)
    parser.add_argument("--target", metavar="GPU", help="add this GPU's profile, so that a refusal shows with no GPU")


def main(arguments: argparse.Namespace) -> int:
    names, has_values = [*FILE_NAMES, *[PROFILE] * bool(arguments.target)], arguments.inputs is not None
    folder = require_folder(arguments, names, (PROFILE, TORCH_SCRIPT))
    with runnable(arguments.document, has_values=has_values) as (graph, checked):
        require_nodes(graph)
        if pytorch_run(graph):
            folder = require_folder(arguments, [*names, TORCH_SCRIPT], (PROFILE,))
        uses_gpu = arguments.target is None and not missing_gpu()
        reproducer = Reproducer(checked, arguments.target, arguments.engine, folder.nearest if uses_gpu else None)
        reproducer.add_data(partial(read_dump, graph, arguments.inputs, arguments.seed), is_needed=has_values)
    folder.write(files := reproducer.files())
    remark(*reproducer.summary())
    say(f"wrote {', '.join(files)} in {folder.path}")
    return CLEAN
