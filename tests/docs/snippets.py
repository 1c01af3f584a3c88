"""Runs the blocks of a page in order, in one folder and with one Python namespace, as a reader would."""

import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.support import ROOT, TIMEOUT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "fixtures/README.md", *sorted((ROOT / "docs").rglob("*.md"))]
_BLOCK = re.compile(r'^(?:<!-- Run by (\S+) -->\n)?```(\w+)(?: title="(.*?)")?\n(.*?)^```', re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    #: The file that runs this block instead, since it installs something.
    run_by: str
    language: str
    #: The file that the reader is to save the block as.
    title: str
    text: str


def blocks(page):
    return [Block(*groups) for groups in _BLOCK.findall(page.read_text(encoding="utf-8"))]


def run_page(page, namespace):
    for block in blocks(page):
        if block.run_by:
            assert (ROOT / block.run_by).exists()
        elif block.title:
            Path(block.title).write_text(block.text, encoding="utf-8")
        elif block.language == "python":
            _python(block.text, namespace)
        elif block.language == "sh":
            assert (done := _shell(block.text)).returncode == 0, done.stdout
        elif block.language == "console":
            _console(block.text)
        elif block.language == "yaml":
            _recipe(block.text)
        else:
            assert block.language == "mermaid", f"nothing runs this block:\n{block.text}"


def _python(source, namespace):
    exec(source, namespace)
    for name in re.findall(r"^def (test_\w+)\(\)", source, re.MULTILINE):
        namespace[name]()


def _shell(script):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 3 * TIMEOUT}
    return subprocess.run(["bash", "-ec", script], env=os.environ | {"PYTHONUNBUFFERED": "1"}, **options)


def _console(transcript):
    """Compares each command's output with the page's. An ellipsis stands for any text, or alone for any lines."""
    for command, shown in re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", transcript, re.MULTILINE):
        lines = (".*".join(map(re.escape, line.split("…"))) + "\n" for line in shown.splitlines())
        done = _shell(command)
        pattern = "".join("(?:.*\n)*" if line == ".*\n" else line for line in lines)
        assert done.returncode in (0, 1) and re.fullmatch(pattern, done.stdout), f"$ {command}\n{done.stdout}"


def _recipe(text):
    """Runs the graphjson steps of a workflow, and finds the hooks that a pre-commit configuration names."""
    steps, hooks = re.findall(r"- run: (graphjson .*)", text), re.findall(r"- id: .*\n", text)
    assert steps or hooks
    assert all(hook in (ROOT / ".pre-commit-hooks.yaml").read_text() for hook in hooks)
    assert (done := _shell("\n".join(steps))).returncode == 0, done.stdout
