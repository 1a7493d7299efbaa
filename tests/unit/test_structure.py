"""These rules about the shape of the source are checked by reading it. import-linter checks the layers."""

import ast
import contextlib
import graphlib
from collections import defaultdict

import pytest

from tests.support.paths import REPOSITORY

MAPPINGS = {"dict", "Dict", "defaultdict", "OrderedDict", "Mapping", "MutableMapping"}
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Source:
    """The modules of a package are parsed, and a name in one can be followed to its definition."""

    def __init__(self, texts):
        self.trees = {module: ast.parse(text) for module, text in texts.items()}
        self.imports = {module: list(_imports(module, tree)) for module, tree in self.trees.items()}
        self.definitions = defaultdict(list)
        for module, tree in self.trees.items():
            for name, node in _definitions(tree.body):
                self.definitions[module, name].append(node)

    def repeated_classes(self):
        places = defaultdict(list)
        for module, tree in self.trees.items():
            for node in ast.walk(tree):
                if isinstance(node, ast.ClassDef):
                    places[node.name].append(module)
        return {name: modules for name, modules in places.items() if len(modules) > 1}

    def import_cycle(self):
        """Unlike import-linter, this also sees a cycle between a package's __init__ and its own modules."""
        graph = {
            module: {target if target in self.trees else target.rpartition(".")[0] for _, target in imports}
            for module, imports in self.imports.items()
        }
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            return error.args[1]
        return None

    def untyped_exports(self):
        """Return the names that another top-level package uses, and that show it a mapping to Any."""
        used = {
            found
            for module, tree in self.trees.items()
            for node in ast.walk(tree)
            if (found := self._find(self._full_name(module, node)))
            and found[0].split(".")[1:2] != module.split(".")[1:2]
        }
        return sorted(
            f"{module}.{name}{member}"
            for module, name in used
            for node in self.definitions[module, name]
            for member, annotation in _public_types(node)
            if self._is_untyped(module, annotation)
        )

    def _full_name(self, module, node):
        if isinstance(node, ast.Name):
            return next((t for name, t in self.imports[module] if name == node.id), f"{module}.{node.id}")
        if isinstance(node, ast.Attribute) and (owner := self._full_name(module, node.value)):
            return f"{owner}.{node.attr}"
        return ""

    def _find(self, full_name):
        """Return the module and name of a definition, following modules that only pass it on."""
        module, _, name = full_name.rpartition(".")
        if (module, name) in self.definitions:
            return module, name
        targets = (t for bound, t in self.imports.get(module, ()) if bound == name and t != full_name)
        return next(map(self._find, targets), None)

    def _expand(self, module, annotation, seen=frozenset()):
        """Yield each part of an annotation with its module, looking through quotes and aliases."""
        for node in ast.walk(annotation):
            yield module, node
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and "[" in node.value:
                with contextlib.suppress(SyntaxError):
                    yield from self._expand(module, ast.parse(node.value, mode="eval"), seen)
            elif (found := self._find(self._full_name(module, node))) and found not in seen:
                for definition in self.definitions[found]:
                    if alias := _aliased(definition):
                        yield from self._expand(found[0], alias, seen | {found})

    def _is_untyped(self, module, annotation):
        return any(
            _last_name(part) == "Any"
            for home, node in self._expand(module, annotation)
            if isinstance(node, ast.Subscript) and _last_name(node.value) in MAPPINGS
            for _, part in self._expand(home, node.slice)
        )


def _imports(module, tree):
    """Yield the name that each import binds and what it stands for, wherever in the module it is."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield alias.asname, alias.name
                if not alias.asname:
                    yield (top := alias.name.partition(".")[0]), top
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            yield from ((alias.asname or alias.name, f"{node.module}.{alias.name}") for alias in node.names)


def _definitions(body):
    for node in body:
        if isinstance(node, (ast.ClassDef, *FUNCTIONS)):
            yield node.name, node
        elif isinstance(node, ast.AnnAssign):
            yield _last_name(node.target), node
        elif isinstance(node, ast.Assign):
            yield from ((_last_name(target), node) for target in node.targets)
        elif isinstance(node, ast.If):
            yield from _definitions([*node.body, *node.orelse])


def _aliased(node):
    """Return the type that an assignment gives another name to, if it may be one."""
    is_alias = isinstance(node, ast.Assign) or (
        isinstance(node, ast.AnnAssign) and _last_name(node.annotation) == "TypeAlias"
    )
    return node.value if is_alias else None


def _public_types(node):
    """Yield the annotations that a user of a definition sees, each with the member that it belongs to."""
    if isinstance(node, FUNCTIONS):
        annotations = [arg.annotation for arg in ast.walk(node.args) if isinstance(arg, ast.arg)]
        yield from (("", annotation) for annotation in (*annotations, node.returns) if annotation)
    elif isinstance(node, ast.ClassDef):
        yield from (("", base) for base in node.bases)
        attributes = [
            (part.target.attr, part)
            for part in ast.walk(node)
            if isinstance(part, ast.AnnAssign) and isinstance(part.target, ast.Attribute)
        ]
        for name, member in (*_definitions(node.body), *attributes):
            if not name.startswith("_") or name.endswith("__"):
                yield from ((f".{name}", annotation) for _, annotation in _public_types(member))
    else:
        yield "", _aliased(node) or node.annotation


def _last_name(node):
    return getattr(node, "id", None) or getattr(node, "attr", "")


@pytest.fixture(scope="module")
def source():
    def module_of(path):
        return ".".join(path.relative_to(REPOSITORY).with_suffix("").parts).removesuffix(".__init__")

    return Source({module_of(path): path.read_text() for path in REPOSITORY.glob("ebpf_egress/**/*.py")})


def test_no_class_name_is_defined_twice(source):
    assert source.repeated_classes() == {}


def test_no_modules_import_each_other(source):
    assert source.import_cycle() is None


def test_no_untyped_dictionary_crosses_a_package_boundary(source):
    assert source.untyped_exports() == []


def test_each_folder_of_unit_tests_mirrors_a_folder_of_the_source():
    unit = REPOSITORY / "tests/unit"
    folders = {path.parent.relative_to(unit) for path in unit.rglob("test_*.py")}
    assert [str(path) for path in folders if not (REPOSITORY / "ebpf_egress" / path).is_dir()] == []


def test_a_repeated_class_is_found():
    found = Source({"p.a": "class _One: ...", "p.b": "def f():\n    class _One: ..."}).repeated_classes()
    assert found == {"_One": ["p.a", "p.b"]}


@pytest.mark.parametrize(
    "back", ["from p.a import f", "if TYPE_CHECKING:\n    from p import a", "def g():\n    import p.a"]
)
def test_a_hidden_cycle_is_found(back):
    assert set(Source({"p.a": "from p.a.b import g", "p.a.b": back}).import_cycle()) == {"p.a", "p.a.b"}


@pytest.mark.parametrize(
    ("definition", "found"),
    [
        ("x = dict[str, Any]", ["p.a.m.x"]),
        ("x: Mapping[str, typing.Any] = {}", ["p.a.m.x"]),
        ("def x() -> list[Json] | None: ...", ["p.a.m.x"]),
        ("async def x(*, a: 'dict[str, Any]'): ...", ["p.a.m.x"]),
        ("Value = Any\ndef x(a: dict[str, Value]): ...", ["p.a.m.x"]),
        ("class x:\n    field: Json", ["p.a.m.x.field"]),
        ("class x:\n    def __init__(self):\n        self.field: Json = {}", ["p.a.m.x.field"]),
        ("class x:\n    def method(self, a: Json): ...", ["p.a.m.x.method"]),
        ("class x:\n    def _private(self, a: Json): ...", []),
        ("def x(a: dict[str, object]):\n    local: Json = {}", []),
    ],
)
@pytest.mark.parametrize("use", ["from p.a.m import x; x", "from p.a import m; m.x", "from p.a import x; x"])
def test_an_untyped_dictionary_is_found_only_where_it_crosses(definition, use, found):
    package = {
        "p.a": "from p.a.m import x",
        "p.a.types": "Json = dict[str, Any]",
        "p.a.m": f"from p.a.types import Json\n{definition}",
    }
    assert Source(package | {"p.b": use}).untyped_exports() == found
    assert Source(package | {"p.a.other": use}).untyped_exports() == []
