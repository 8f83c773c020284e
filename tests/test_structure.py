"""Who may import whom."""

import ast
import importlib.util

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "dparrays"


def imports_of(path):
    """As dotted names, each with the name that is taken from it."""
    package = ".".join(path.relative_to(ROOT).parent.parts)
    statements = ast.parse(path.read_text()).body
    run = [s for s in statements if not (isinstance(s, ast.If) and ast.unparse(s.test) == "TYPE_CHECKING")]
    for node in (node for statement in run for node in ast.walk(statement)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def strays(room, is_allowed):
    paths = [*PACKAGE.glob(f"{room}.py"), *PACKAGE.glob(f"{room}/**/*.py")]
    assert paths
    pairs = (
        (path.relative_to(PACKAGE).with_suffix("").parts, name) for path in paths for name in imports_of(path)
    )
    return [f"{'/'.join(path)}: {name}" for path, name in pairs if not is_allowed(path, name.split("."))]


def test_operations_share_code_only_through_blocks():
    assert not strays(
        "kernels", lambda path, name: name[:2] != ["dparrays", "kernels"] or name[2] in (path[1], "blocks")
    )


FLOORS = [
    "dtypes",
    "language",
    "layout",
    "scalars",
    "planning problems",
    "backends kernels",
    "arrays",
    "runtime",
    "lang ops",
    "graph",
    "numpy onnx torch",
]


@pytest.mark.parametrize("room", " ".join(FLOORS).split())
def test_a_room_imports_only_from_the_floors_below_it(room):
    floor = next(at for at, rooms in enumerate(FLOORS) if room in rooms.split())
    allowed = {room, *" ".join(FLOORS[:floor]).split()}
    assert not strays(room, lambda _, name: name[0] != "dparrays" or name[1] in allowed)


def test_every_room_has_a_floor():
    rooms = {path.stem for path in PACKAGE.iterdir() if not path.name.startswith(("_", "py.typed"))}
    assert rooms - {"cli", "demo"} == set(" ".join(FLOORS).split())


@pytest.mark.parametrize("room", ["kernels", "language", "scalars"])
def test_kernels_know_nothing_of_their_compilers(room):
    compilers = {"cuda", "dpctl", "dpnp", "llvmlite", "numba", "numba_dpex"}
    assert not strays(room, lambda _, name: name[0] not in compilers)
