"""A user can import every type that a public signature names."""

import inspect
import typing

import pytest

from nlm_jax import layers, models, ops

PUBLIC = {
    f"{package.__name__}.{name}": getattr(package, name)
    for package in (ops, layers, models)
    for name in package.__all__
}


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("nlm_jax.")


def public_functions(thing):
    if not inspect.isclass(thing):
        return [thing] if inspect.isfunction(thing) else []
    names = (n for n in dir(thing) if n in ("__init__", "__call__") or not n.startswith("_"))
    members = (getattr(thing, name, None) for name in names)
    functions = (member.fget if isinstance(member, property) else member for member in members)
    return [function for function in functions if inspect.isroutine(function) and is_ours(function)]


def types_in(annotation):
    parts = annotation if isinstance(annotation, list) else typing.get_args(annotation)
    found = {kind for part in parts for kind in types_in(part)}
    return found | {annotation} if inspect.isclass(annotation) and is_ours(annotation) else found


def types_named_by(thing):
    annotated = [*public_functions(thing), *([thing] if inspect.isclass(thing) else [])]
    return types_in([hint for each in annotated for hint in typing.get_type_hints(each).values()])


def test_the_walk_finds_types_in_methods_unions_and_fields():
    assert {layers.KVCache, layers.Source, layers.Distances} <= types_named_by(layers.Stack)
    assert ops.RotaryScaling in types_named_by(models.TransformerConfig)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_a_docstring_and_names_only_exported_types(name):
    exported = [thing for thing in PUBLIC.values() if inspect.isclass(thing)]
    assert types_named_by(PUBLIC[name]).difference(exported) == set()
    assert [f.__qualname__ for f in public_functions(PUBLIC[name]) if needs_a_docstring(f)] == []


def needs_a_docstring(function):
    return function.__name__ != "__init__" and not function.__doc__
