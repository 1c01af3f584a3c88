"""Gets a graph's program: from the cache if it is there, and otherwise from the compiler."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from graphjson._arrays.errors import RunError
from graphjson._backends.cudnn.compiler.identity import Identity
from graphjson._backends.cudnn.compiler.program import AS_WRITTEN, CudnnStep, Program
from graphjson._backends.cudnn.frontend.installation import installation
from graphjson._backends.cudnn.frontend.targets import Target
from graphjson._backends.cudnn.storage.cache import Cache, own_source
from graphjson._backends.cudnn.storage.plan_file import PlanFile, encode, stamp
from graphjson._version import __version__


def obtain(
    identity: Identity,
    target: Target,
    cache: Cache | None,
    may_split: bool = True,
    tune: Callable[[Program], Program] | None = None,
    engine: str | None = None,
) -> Program:
    """Returns the program. A tuned one takes the place of the untuned one in the cache, and a pinned one stays out."""
    cache = None if engine else cache
    key, dump = _key(identity, target, may_split) if cache else "", os.environ.get("GRAPHJSON_DUMP")
    cached = None
    if data := cache and cache.read(key):
        with contextlib.suppress(RunError):
            program = PlanFile.parse("the cached plan", data, identity).load(identity, target)
            cached = program if program.is_tuned or not tune else None
    if cached and not dump:
        return cached

    from graphjson._backends.cudnn.compiler.pipeline import compile_program  # a hit does not pay for importing it

    program = compile_program(identity, target, may_split, Path(dump) if dump else None, engine)
    if cached:
        return cached  # dumping must not change what runs
    if tune:
        program = tune(program)
    if cache:
        with contextlib.suppress(RunError):
            cache.write(key, encode(program, identity, target))
    return program


def from_plan_file(file: PlanFile, identity: Identity, target: Target, cache: Cache | None) -> Program:
    """Returns the file's program, or a new one if it holds a plan that has since become known to be wrong."""
    program = file.load(identity, target)
    for step in (s for s in program.steps if isinstance(s, CudnnStep) and not s.why.startswith(AS_WRITTEN)):
        if ban := next((bug for bug in step.bugs if bug.entry.is_avoided), None):
            sound = obtain(identity, target, cache)
            change = f"compiled the graph again, because {file.name} holds the engine {step.plan.engine}, and {ban}"
            return replace(sound, changes=(change, *sound.changes))
    return program


def _key(identity: Identity, target: Target, may_split: bool) -> str:
    # The fingerprint leaves out what does not change the meaning, but this changes the kernel.
    implementations = [asked for node in identity.nodes if (asked := node.op.asked_implementation())]
    compiled_with = __version__, own_source(), installation(), target.provenance
    return repr((compiled_with, stamp(identity, target), may_split, implementations))
