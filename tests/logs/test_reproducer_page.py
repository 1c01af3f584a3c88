import re
import shlex
import shutil

from tests.logs.support import BACKEND
from tests.support import FIXTURES, ROOT, cli

PAGE = (ROOT / "docs/reproducer.md").read_text(encoding="utf-8")


def test_the_commands_work_as_written(tmp_path, monkeypatch):
    shutil.copy(FIXTURES / "logs/pytorch-2.11.log", tmp_path / "train.log")
    shutil.copytree(BACKEND, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    outcomes = []
    for command in re.findall(r"^(?:\$ )?graphjson (.*)", PAGE, re.MULTILINE):
        words = [next(tmp_path.glob(word)) if "*" in word else word for word in shlex.split(command)]
        outcomes.append(cli(*words))

    assert [outcome.status for outcome in outcomes] == [0, 0, 0, 0, 0, 1]
    for block, outcome in zip(re.findall(r"```console\n.*\n([^`]*)", PAGE), outcomes[:2], strict=True):
        for line in block.splitlines():
            assert line.partition("…")[0] in outcome.out + outcome.err
