from importlib import resources
from pathlib import Path

import typer

import nlm_jax
from nlm_jax.cli.commands import app
from tests import helpers
from tests.released.interface import commands, interface

PINNED = set(Path(__file__).with_name("interface.txt").read_text(encoding="utf-8").splitlines())


def test_no_public_name_argument_flag_or_key_has_gone():
    assert sorted(PINNED - set(interface())) == []


def test_none_has_come_without_being_pinned():
    assert sorted(set(interface()) - PINNED) == []


def test_each_commands_help_has_an_example_of_it_with_flags_that_it_takes():
    for name, command in commands(typer.main.get_command(app)):
        assert f"Example: {name}" in helpers.nlm(*name.split()[1:], "--help").stdout
        flags = {word for word in command.epilog.split() if word.startswith("--")}
        assert flags <= {flag for own in command.params for flag in own.opts}


def test_the_package_has_its_version_and_says_that_it_is_typed():
    assert helpers.nlm("--version").stdout == f"nlm-jax {nlm_jax.__version__}\n"
    assert (resources.files("nlm_jax") / "py.typed").is_file()
