"""Turns cuDNN's answers into the findings of `validate --target`, and drops the warnings that they settle."""

from collections.abc import Sequence

from graphjson._backends.cudnn.frontend.libraries import OLDEST_CUDNN
from graphjson._backends.cudnn.frontend.targets import read_profile
from graphjson._debug.ask import Answer
from graphjson._debug.support.probe import TooOld, ask_cudnn, ask_oldest
from graphjson._debug.support.releases import find_release
from graphjson._diagnostics import Finding
from graphjson._diagnostics.rules import attention, backends
from graphjson._verify import Checked, unknown_parts
from graphjson._verify.known_bugs import Version, dotted, parse_version, stack_of

_ANSWERED = (None, backends.CUDNN_REFUSES.code, backends.COMPILED_BUT_NOT_RUN.code)
_LASTING_LIMITS = attention.NEEDS_OTHER_GPU, attention.BEYOND_CUDNN


def add_answers(
    documents: Sequence[Checked], targets: Sequence[str], cudnn: str | None, cuda: str
) -> list[Version | None]:
    """Changes the findings of the valid documents, and returns the version that each was held to."""
    sms = {target: read_profile(target).sm_version for target in targets}
    release, asked = find_release(cudnn, cuda), []
    for checked in filter(lambda checked: checked.is_valid, documents):
        if unknown := unknown_parts(checked.require()):
            checked.analysis.findings += unknown
        elif checked.require().nodes:
            asked.append(checked)
    graphs, too_old = [checked.require() for checked in asked], release.too_old
    try:
        answers = ask_cudnn(graphs, list(sms), release._replace(too_old=None))
    except TooOld as error:
        answers, too_old = ask_oldest(graphs, list(sms), cuda), too_old or error.args[0]
    answering = parse_version(answers.cudnn) or ()
    chosen = too_old or (answering if cudnn else None)
    for checked, row in zip(asked, answers.rows, strict=True):
        _add(checked, list(zip(sms.values(), row, strict=True)), answering, chosen)
    return [chosen or stack_of(checked.analysis.resolved).cudnn or answering for checked in documents]


def _add(checked: Checked, answers: list[tuple[int, Answer]], answering: Version, chosen: Version | None) -> None:
    graph, analysis = checked.require(), checked.analysis
    named = stack_of(graph).cudnn
    version = chosen or named or answering
    known, settled = list[Finding](), list[Finding]()
    for sm, answer in answers:
        for finding in analysis.known_bugs(version, sm):
            is_limit = finding.rule is attention.NEEDS_NEWER_CUDNN
            if answer.code not in _ANSWERED or not (is_limit or finding.rule in _LASTING_LIMITS):
                known.append(finding)
            elif is_limit and version != answering:
                # Only the table can speak for a version that cannot be asked, so its warning stays.
                (settled if answer.status == "builds" and version >= OLDEST_CUDNN else known).append(finding)
    analysis.replace_known_bugs(known)
    if all(answer.status == "builds" for _, answer in answers):
        analysis.findings[:] = [finding for finding in analysis.findings if finding.rule is not attention.PAGE_SIZES]
    analysis.findings += dict.fromkeys(filter(None, (answer.finding(graph) for _, answer in answers)))
    if (other := version if version != answering else named) and other != answering:
        analysis.findings.append(_other_version(other, answering, other == named, settled))


def _other_version(other: Version, answering: Version, is_named: bool, settled: list[Finding]) -> Finding:
    whose = "the document was written with" if is_named else "the chosen version is"
    message = f"{whose} cuDNN {dotted(other)}, but this verdict is from {dotted(answering)}"
    message += f", so it does not clear a failure on {dotted(other)}"
    message += "".join(dict.fromkeys(f"; {finding.message}" for finding in settled))
    if other >= OLDEST_CUDNN:
        help = f"To ask that version, add `--cudnn {dotted(other)}`."
    else:
        help = f"No cuDNN before {dotted(OLDEST_CUDNN[:2])} can be asked; the warnings about it come from known bugs."
    return backends.OTHER_CUDNN.at(None, ("cudnn_backend_version",) if is_named else (), message, help)
