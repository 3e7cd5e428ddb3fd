"""Modules loaded from users' files, kept so that other machines can load them too.

A file becomes a module named after its code. The modules beside it that it imports become its submodules, so two
folders may each have their own `helpers.py`, and nothing is added to `sys.path`.
"""

import ast
import builtins
import hashlib
import importlib
import importlib.abc
import importlib.util
import os
import sys
import types
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any, NamedTuple


class Source(NamedTuple):
    file: str
    code: bytes


Sources = dict[str, Source]
"""A user's file under the name "", and the modules beside it under the names by which it imports them."""

SOURCES: dict[str, Sources] = {}
"""The code of each module that was loaded from a file."""
_data_stamps: dict[str, list[tuple[str, int, int]]] = {}


def load_file(file: Path) -> types.ModuleType:
    """The module of a user's file. Its name changes with its code and with that of the modules beside it."""
    file = file.parent.resolve() / file.name
    sources = {"": Source(str(file), file.read_bytes())}
    waiting = list(sources.values())
    while waiting:
        for name in _imported_names(waiting.pop()):
            if name not in sources and name not in (*sys.stdlib_module_names, __package__, file.stem):
                found = _modules_named(name, file.parent)
                sources |= found
                waiting += found.values()
    code = b"".join(name.encode() + sources[name].code for name in sorted(sources))
    return load_sources(f"user_{hashlib.sha256(code).hexdigest()[:16]}", sources)


def load_sources(name: str, sources: Sources) -> types.ModuleType:
    """Run the code once, and again only if it now lies elsewhere or a data file that it names has changed."""
    if name in sys.modules and SOURCES.get(name) == sources and _data_stamps.get(name) == _stamps(sources):
        return sys.modules[name]
    for loaded in [each for each in sys.modules if each.partition(".")[0] == name]:
        del sys.modules[loaded]
    if _Importer not in map(type, sys.meta_path):
        sys.meta_path.insert(0, _Importer())
    SOURCES[name] = sources
    module = importlib.import_module(name)
    _data_stamps[name] = _stamps(sources)
    return module


def _nodes(source: Source) -> Iterator[ast.AST]:
    try:
        return ast.walk(ast.parse(source.code, source.file))
    except SyntaxError:
        return iter(())  # Importing the module reports it, and it may never be imported.


def _imported_names(source: Source) -> Iterator[str]:
    """The top-level modules that the code imports, anywhere."""
    for node in _nodes(source):
        if isinstance(node, ast.ImportFrom) and node.module:
            yield node.module.partition(".")[0]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from (alias.name.partition(".")[0] for alias in node.names)


def _modules_named(name: str, folder: Path) -> Sources:
    """The module of this name in the folder, or all the modules of such a package."""
    package, single = folder / name, folder / f"{name}.py"
    if not (package / "__init__.py").is_file():
        if single.is_file():
            return {name: Source(str(single), single.read_bytes())}
        # As in Python, a plain folder is a package only if nothing else has its name.
        if not package.is_dir() or name in sys.modules or importlib.util.find_spec(name):
            return {}
    found: Sources = {}
    for file in sorted(package.rglob("*.py")):
        parts = file.relative_to(folder).with_suffix("").parts
        for depth in range(1, len(parts)):
            found.setdefault(".".join(parts[:depth]), Source(str(folder.joinpath(*parts[:depth], "__init__.py")), b""))
        found[".".join(parts).removesuffix(".__init__")] = Source(str(file), file.read_bytes())
    return found


def _stamps(sources: Sources) -> list[tuple[str, int, int]]:
    """The size and age of each file that a string in the code names, from its folder or from the working one."""
    stamps = []
    for source in sources.values():
        texts = {node.value for node in _nodes(source) if isinstance(node, ast.Constant) and type(node.value) is str}
        for text in sorted(texts):
            for file in filter(os.path.isfile, [os.path.join(os.path.dirname(source.file), text), text]):
                stamps.append((file, os.stat(file).st_size, os.stat(file).st_mtime_ns))
    return stamps


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Lets Python import from `SOURCES`."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        root, _, inner = fullname.partition(".")
        if inner not in SOURCES.get(root, {}):
            return None
        is_package = not inner or SOURCES[root][inner].file.endswith("__init__.py")
        return ModuleSpec(fullname, self, is_package=is_package)

    def exec_module(self, module: types.ModuleType) -> None:
        root, _, inner = module.__name__.partition(".")
        sources = SOURCES[root]
        module.__file__, code = sources[inner]

        def import_beside(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            top = name.partition(".")[0]
            # A module that the user's own program has imported is shared with it.
            if level or top not in sources or _same_file(sys.modules.get(top), sources[top].file):
                return builtins.__import__(name, globals, locals, fromlist, level)
            found = builtins.__import__(f"{root}.{name}", globals, locals, fromlist)
            return found if fromlist else sys.modules[f"{root}.{top}"]

        if len(sources) > 1:
            vars(module)["__builtins__"] = {**vars(builtins), "__import__": import_beside}
        exec(compile(code, module.__file__, "exec"), vars(module))


def _same_file(module: types.ModuleType | None, file: str) -> bool:
    return os.path.realpath(getattr(module, "__file__", None) or "") == os.path.realpath(file)
