"""Each command's --help ends with examples that the command accepts."""

import shlex

import pytest

from graphjson._cli.dispatch import _parse
from graphjson._cli.main import COMMANDS


@pytest.mark.parametrize("command", COMMANDS)
def test_the_help_has_examples_that_parse(command, capsys):
    with pytest.raises(SystemExit):
        _parse(COMMANDS, [command, "--help"])
    examples = capsys.readouterr().out.partition("\nexamples:\n")[2].splitlines()

    assert examples
    for example in examples:
        program, *words = shlex.split(example.partition(" > ")[0])
        assert program == "graphjson"
        assert _parse(COMMANDS, words).main.__module__ == f"graphjson._cli.commands.{command}"
