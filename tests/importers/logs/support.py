"""The recorded logs, and a short way to run `extract` on them."""

import gzip
import json
import re
import tarfile
from functools import cache
from typing import NamedTuple

import graphjson
from tests.support import FIXTURES, cli

BACKEND, PASTED = FIXTURES / "logs/backend", FIXTURES / "logs/pasted"
VERSIONS = ("9.13", "9.19", "9.29")


@cache
def corpus(version):
    """Maps the name of each corpus graph to the entries that this version of cuDNN logs for it."""
    with tarfile.open(BACKEND / f"corpus-{version}.tar.gz") as archive:
        return {member.name.removesuffix(".log"): archive.extractfile(member).read().decode() for member in archive}


def whole(name):
    return gzip.decompress((BACKEND / f"{name}.log.gz").read_bytes()).decode()


def logged(name, version="9.29"):
    """Returns the JSON value of a corpus graph's last entry."""
    return json.loads(re.findall(r"val=(\{.*\});", corpus(version)[name])[-1])


def entry(function, *body, severity="I", thread=1):
    lines = [f"{severity.lower()}!     {line}" for line in body]
    ending = f"{severity.lower()}! Process=1; Thread={thread}; GPU=0; Handle=NULL; StreamId=NULL."
    return "\n".join([f"{severity}! CuDNN (v92900 40) function {function}() called:", *lines, ending, "", ""])


def graph_entry(value, function="cudnnBackendFinalizeGraphVisualize", **options):
    return entry(function, f"apiLog: type=json; val={json.dumps(value, separators=(',', ':'))};", **options)


class Extracted(NamedTuple):
    status: int
    #: The table's rows, each by its headings.
    rows: list
    err: str
    folder: object

    def path(self, row=0):
        return self.folder / self.rows[row]["graph"]

    def graph(self, row=0):
        return graphjson.load(self.path(row))

    def record(self, row=0):
        return json.loads(self.path(row).read_text()).get("graphjson_log")


def extract_paths(folder, *arguments):
    status, out, err = cli("extract", *arguments, "-o", folder)
    heading, *lines = out.splitlines() or [""]
    columns = [(match[0], match.start()) for match in re.finditer(r"\S+( \S+)*", heading)]
    ends = [start for _, start in columns[1:]] + [None]
    rows = [{name: row[start:end].strip() for (name, start), end in zip(columns, ends, strict=True)} for row in lines]
    return Extracted(status, rows, err, folder)


def extract(tmp_path, *logs):
    """Saves each text as a log, and extracts from all of them."""
    paths = [tmp_path / f"{index}.log" for index in range(len(logs))]
    for path, log in zip(paths, logs, strict=True):
        path.write_bytes(log if isinstance(log, bytes) else log.encode())
    return extract_paths(tmp_path / "out", *paths)
