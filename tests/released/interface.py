"""All that a program may rely on. To pin what has been added:

python -m tests.released.interface > tests/released/interface.txt
"""

import inspect

import typer

import nlm_jax
from nlm_jax.cli.commands import app
from nlm_jax.config.presets import ALL_PRESETS
from nlm_jax.config.settings import KEYS
from nlm_jax.config.task_names import TASK_NAMES


def commands(command, name="nlm"):
    yield name, command
    for own, below in getattr(command, "commands", {}).items():
        yield from commands(below, f"{name} {own}")


def _arguments(name, function):
    """A line for each, with its place unless it is given only by name."""
    for place, argument in enumerate(inspect.signature(function).parameters.values()):
        where = "by name" if argument.kind is argument.KEYWORD_ONLY else f"at {place}"
        needed = "required" if argument.default is argument.empty else "optional"
        if argument.name != "self":
            yield f"{name}({argument.name}) {where}, {needed}"


def _python(name, value):
    yield name
    if inspect.ismodule(value):
        for own in value.__all__:
            yield from _python(f"{name}.{own}", getattr(value, own))
    elif inspect.isfunction(value):
        yield from _arguments(name, value)
    elif inspect.isclass(value) and value.__name__ in ("Model", "TextTask", "Tokenizer"):
        for own in vars(value):
            if own == "__call__" or not own.startswith("_"):
                yield from _python(f"{name}.{own}", getattr(value, own))
    elif inspect.isclass(value):
        for own in ("__init__", "__call__", "start", "step", "attend"):
            if inspect.isfunction(method := vars(value).get(own)):
                yield from _arguments(f"{name}.{own}", method)


def interface():
    lines = [*_python("nlm_jax", nlm_jax), *(f"key {key}" for key in KEYS)]
    lines += [f"task {name}" for name in TASK_NAMES] + [f"preset {name}" for name in ALL_PRESETS]
    for name, command in commands(typer.main.get_command(app)):
        flags = (flag for own in command.params for flag in (*own.opts, *own.secondary_opts))
        lines += [name, *(f"{name} {flag}" for flag in flags)]
    return lines


if __name__ == "__main__":
    print("\n".join(interface()))
