"""Modules loaded from users' files, kept so that other machines can load them too."""

import sys
import types

SOURCES: dict[str, tuple[str, bytes]] = {}
"""The file name and code of each module that was loaded from a file."""


def load_source(name: str, file: str, code: bytes) -> types.ModuleType:
    if name not in sys.modules:
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = file
        try:
            exec(compile(code, file, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        SOURCES[name] = (file, code)
    return sys.modules[name]
