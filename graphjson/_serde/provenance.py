"""Reads and writes a document's `graphjson_log`: what a log or a capture says happened to the graph."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from graphjson._ir import Graph
from graphjson._ir.tensor import ExtraFields
from graphjson._serde.models import LOG_KEY


def provenance(graph: Graph) -> Mapping[str, Any]:
    extra = graph._envelope.extra
    record = extra.redundant.get(LOG_KEY) if extra else None
    return record if isinstance(record, dict) else {}


def set_provenance(graph: Graph, record: Mapping[str, object]) -> None:
    extra = graph._envelope.extra or ExtraFields()
    graph._envelope = replace(
        graph._envelope, extra=replace(extra, redundant={**extra.redundant, LOG_KEY: dict(record)})
    )


def recorded_engine(graph: Graph) -> str | None:
    engine = provenance(graph).get("engine")
    return engine if isinstance(engine, str) else None


def recorded_gpu(graph: Graph) -> int | None:
    sm_version = provenance(graph).get("sm_version")
    return sm_version if isinstance(sm_version, int) else None


def recorded_frontend(graph: Graph) -> int | None:
    """Returns the cudnn-frontend that built the graph. PyTorch has one of its own, and does not say which."""
    return None if "pytorch" in provenance(graph) else graph._envelope.cudnn_frontend_version
