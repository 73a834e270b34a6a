"""The package keeps the shape that docs/architecture.md describes."""

import ast
import graphlib
from pathlib import Path

import nlm_jax
from nlm_jax.tasks import all_tasks
from nlm_jax.tasks.task import Task

PACKAGE = Path(nlm_jax.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imports_of(module):
    """Yield each module of ours that a file imports anywhere, with the name that it takes."""
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from ((each.name, None) for each in node.names if each.name in MODULES)
        elif isinstance(node, ast.ImportFrom) and node.module in MODULES:
            for each in node.names:
                whole = f"{node.module}.{each.name}"
                yield (whole, None) if whole in MODULES else (node.module, each.name)


def test_no_files_import_each_other_in_a_circle():
    graph = {module: {other for other, _ in imports_of(module)} for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_the_built_in_tasks_use_only_what_users_get_of_the_trainer():
    users = [
        m for m in MODULES if m.startswith(("nlm_jax.api", "nlm_jax.tasks", "nlm_jax.recipes"))
    ]
    taken = {
        name for user in users for of, name in imports_of(user) if of.startswith("nlm_jax.training")
    }
    assert "fit" in taken
    assert taken <= set(nlm_jax.__all__)


def test_only_fit_makes_a_trainer():
    users = [m for m in MODULES if "nlm_jax.training.trainer" in dict(imports_of(m))]
    assert users == ["nlm_jax.training.fit"]


def test_a_task_is_one_class_with_at_most_one_shared_base():
    def below(kind):
        return [each for child in kind.__subclasses__() for each in (child, *below(child))]

    tasks = {type(task) for task in all_tasks()}
    assert tasks <= set(below(Task))
    for kind in below(Task):
        assert len(kind.__bases__) == 1
        assert kind.__mro__.index(Task) <= 2
        assert not (kind in tasks and kind.__subclasses__())
