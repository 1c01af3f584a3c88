"""Logs that are compressed, in archives, or wrapped by a container runtime or an export."""

import bz2
import csv
import gzip
import html
import io
import json
import lzma
import tarfile
import zipfile

import pytest

from tests.importers.logs.support import extract, extract_paths, whole


def zipped(data):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("logs/", "")
        archive.writestr("logs/rank1.log", data)
    return stream.getvalue()


def tarred(data):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        member = tarfile.TarInfo("logs/rank1.log")
        member.size = len(data)
        archive.addfile(member, io.BytesIO(data))
    return stream.getvalue()


PACKED = {
    "xz": lzma.compress,
    "bzip2": bz2.compress,
    "zip": zipped,
    "gzip in tar.xz": lambda data: lzma.compress(tarred(gzip.compress(data))),
    "utf-16 in zip": lambda data: zipped(data.decode().encode("utf-16")),
}


@pytest.mark.parametrize("form", PACKED)
def test_a_packed_log_is_read(form, tmp_path):
    extracted = extract(tmp_path, PACKED[form](whole("refused").encode()))
    assert (extracted.status, extracted.rows[0]["line"], extracted.record()["outcome"]) == (0, "1055", "failed")


@pytest.mark.parametrize("form", PACKED)
def test_a_packed_log_that_is_cut_short_is_named(form, tmp_path):
    data = PACKED[form](whole("refused").encode())
    status, _, err, _ = extract(tmp_path, whole("refused.frontend"), data[: len(data) // 2])
    assert status == 1 and "1.log: the compressed data is cut short" in err


@pytest.mark.parametrize(
    "data, status, reason",
    [
        (b"\x28\xb5\x2f\xfd" + bytes(40), 2, "1.log is packed with Zstandard"),
        (b"\x93NUMPY" + bytes(40), 2, "1.log is a NumPy .npy file, not a log"),
        (b"", 0, "1.log. It is empty"),
        (b"loss 0.3\n", 0, "1.log. It is no log of cuDNN"),
        (html.escape(whole("refused.frontend")).encode(), 0, "1.log. It holds a graph, but an export has escaped"),
    ],
    ids=["zstd", "npy", "empty", "other text", "html"],
)
def test_a_file_that_adds_nothing_is_named_with_the_reason(data, status, reason, tmp_path):
    extracted = extract(tmp_path, whole("refused.frontend"), data)
    assert (extracted.status, len(extracted.rows)) == (status, 1) and reason in extracted.err


def test_linked_folders_are_followed_once_and_other_files_are_listed(tmp_path):
    for folder in ("logs", "elsewhere"):
        (tmp_path / folder).mkdir()
    (tmp_path / "elsewhere/rank1.log").write_text(whole("refused.frontend"))
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "logs")
    (tmp_path / "logs/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "logs/notes.txt").write_text("notes")
    status, (row,), err, _ = extract_paths(tmp_path / "out", tmp_path / "logs")
    assert (status, row["built"]) == (0, "1") and f"found no graph in {tmp_path}/logs/notes.txt\n" in err


def as_csv(lines):
    csv.writer(stream := io.StringIO()).writerows([("time", "message"), *enumerate(lines, 1772359200)])
    return stream.getvalue()


def pieces(lines):
    for line in lines:
        starts = range(0, len(line) + 1, 300)
        yield from ((line[start : start + 300], start == starts[-1]) for start in starts)


WRAPPED = {
    "notebook": lambda lines: json.dumps({"cells": [{"outputs": [{"text": [f"{x}\n" for x in lines]}]}]}, indent=1),
    "indented JSON": lambda lines: json.dumps([{"at": at, "text": x} for at, x in enumerate(lines)], indent=2),
    "CSV": as_csv,
    "Kubernetes": lambda lines: "".join(
        f"2026-03-01T10:00:00.{at:09}Z stderr {'F' if is_last else 'P'} {text}\n"
        for at, (text, is_last) in enumerate(pieces(lines))
    ),
    "Docker": lambda lines: "".join(
        json.dumps({"log": text + "\n" * is_last, "stream": "stderr", "time": str(at)}) + "\n"
        for at, (text, is_last) in enumerate(pieces(lines))
    ),
}


@pytest.mark.parametrize("form", WRAPPED)
@pytest.mark.parametrize("name", ["refused", "refused.frontend", "no-pattern"])
def test_a_wrapped_log_gives_the_same_document(name, form, tmp_path):
    clean = extract(tmp_path, whole(name)).record()
    extracted = extract(tmp_path, WRAPPED[form](whole(name).splitlines()))
    assert (extracted.status, len(extracted.rows), extracted.record()) == (0, 1, clean)
