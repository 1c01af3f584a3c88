import re
import shlex
import shutil

from tests.support import FIXTURES, ROOT, cli

PAGE = (ROOT / "docs/reproducer.md").read_text(encoding="utf-8")


def test_the_commands_work_as_written(tmp_path, monkeypatch):
    shutil.copy(FIXTURES / "logs/pytorch-2.11.log", tmp_path / "train.log")
    monkeypatch.chdir(tmp_path)
    outcomes = {}
    for command in re.findall(r"^(?:\$ )?graphjson (.*)", PAGE, re.MULTILINE):
        words = [next(tmp_path.glob(word)) if "*" in word else word for word in shlex.split(command)]
        outcomes[words[0]] = cli(*words)

    statuses = {command: outcome.status for command, outcome in outcomes.items()}
    assert statuses == {"extract": 0, "validate": 0, "show": 0, "run": 0, "diff": 1}
    rows = re.findall(r"^\d  sdpa[^…\n]*", PAGE, re.MULTILINE)
    assert len(rows) == 4 and all(row in outcomes["extract"].out for row in rows)
