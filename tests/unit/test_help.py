"""Each command's --help has examples that work."""

import re
import shlex

import pytest

from bridge.cli.main import import_commands, parse

COMMANDS = list(import_commands([]))


def help_of(capsys, *command):
    with pytest.raises(SystemExit, match="0"):
        parse([*command, "--help"])
    return capsys.readouterr().out


def examples_in(text):
    """The arguments of each example, without what a shell would take for itself."""
    block = text.partition("\nexamples:\n")[2].partition("\n\n")[0]
    lines = [line for line in block.splitlines() if not line.startswith("  #")]
    return [shlex.split(re.search(r"mcp-bridge ([^|>#]*)", line)[1]) for line in lines]


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_examples_that_parse(capsys, command):
    examples = examples_in(help_of(capsys, command))
    assert {parse(example).subcommand for example in examples} == {command}


def test_the_top_level_lists_every_command_and_has_examples_that_parse(capsys):
    text = help_of(capsys)
    assert re.findall(r"^    ([a-z]+)  ", text, re.MULTILINE) == COMMANDS
    *examples, for_help = examples_in(text)
    assert [parse(example).subcommand for example in examples] == ["demo", "serve"]
    assert help_of(capsys, *for_help).startswith("usage: mcp-bridge serve")


@pytest.mark.parametrize("command", COMMANDS)
def test_prose_fits_the_terminal(capsys, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "80")
    paragraphs = help_of(capsys, command).split("\n\n")
    prose = [each for each in paragraphs if not each.startswith(("usage:", "examples:"))]
    assert max(len(line) for each in prose for line in each.splitlines()) <= 80
