"""The error for inputs or graphs that cannot be run."""

from collections.abc import Iterable

from graphjson._diagnostics import Finding, GraphError


class RunError(GraphError):
    """Keeps its findings, so that a caller who has the document can place them in it."""

    def __init__(self, findings: Iterable[Finding]) -> None:
        self.findings = list(findings)
        super().__init__(finding.diagnostic() for finding in self.findings)
        self.args = (self.findings,)


def refuse(findings: Iterable[Finding]) -> None:
    """Raises the errors among the findings, if there are any."""
    if errors := [finding for finding in findings if finding.is_error]:
        raise RunError(errors)
