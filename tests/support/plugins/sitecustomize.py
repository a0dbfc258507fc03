"""Spares the pytests that tests start the work that is the same in each, a fifth of their time.

That is finding pytest's modules, and compiling regular expressions and dataclasses' methods. Run
as a script, this file does the work once and stores the results. None of accelshard is stored.
"""

import gc
import marshal
import os
import sys

STORE = os.path.join(os.path.dirname(__file__), "__pycache__", "start.marshal")
PYTHON = sys.version, sys.prefix


def _is_pytest():
    words = sys.orig_argv[1:3]
    is_worker = words == ["-u", "-c"]
    return is_worker or words == ["-m", "pytest"] or "pytest" in map(os.path.basename, words[:1])


def _use_modules(modules, load):
    # These are importlib's, which would itself have to be imported.
    from _frozen_importlib_external import PathFinder, SourceFileLoader, spec_from_file_location

    library = os.path.dirname(os.__file__)

    class Loader(SourceFileLoader):
        def get_code(self, name):
            return load(modules[name][2])

    class Finder:
        @staticmethod
        def find_spec(name, path=None, target=None):
            if name not in modules or library not in sys.path:
                return None
            file, folders, _ = modules[name]
            # A test's own module of the same name comes first, as it would without us.
            if path is None and PathFinder.find_spec(name, sys.path[: sys.path.index(library)]):
                return None
            if path is not None and not file.startswith(tuple(path)):
                return None
            return spec_from_file_location(
                name, file, loader=Loader(name, file), submodule_search_locations=folders
            )

    sys.meta_path.insert(sys.meta_path.index(PathFinder), Finder)


def _use_patterns(patterns, load):
    import _sre
    import re

    def compile_pattern(pattern, flags=0):
        place = isinstance(pattern, str) and patterns.get((pattern, int(flags)))
        return _sre.compile(pattern, *load(place)) if place else original(pattern, flags)

    compiler = getattr(re, "_compiler", None) or re.sre_compile  # the latter before Python 3.11
    original, compiler.compile = compiler.compile, compile_pattern


def _use_methods(methods, load):
    import dataclasses

    def run(source, *scopes):
        exec(load(methods[source]) if source in methods else source, *scopes)

    dataclasses.exec = run


def _use():
    gc.disable()  # as quick_exit does, but before the imports
    import mmap

    try:
        with open(STORE, "rb") as file:
            store = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    except OSError:
        return

    def load(place):
        return marshal.loads(store[place:])

    python, modules, patterns, methods = load(int.from_bytes(store[:8], "big"))
    if python == PYTHON:
        _use_modules(modules, load)
        _use_patterns(patterns, load)
        _use_methods(methods, load)


def _store():
    import _sre

    store = bytearray(8)  # for the place of the index
    modules, patterns, methods = {}, {}, {}

    def keep(value):
        place = len(store)
        store.extend(marshal.dumps(value))
        return place

    def note_pattern(pattern, flags, code, *groups):
        if isinstance(pattern, str):
            asked = int(sys._getframe(1).f_locals["flags"])  # `flags` adds the pattern's own
            patterns[pattern, asked] = keep((int(flags), [*map(int, code)], *groups))
        return original(pattern, flags, code, *groups)

    def note_method(source, *scopes):
        methods[source] = keep(compile(source, "<string>", "exec"))
        exec(source, *scopes)

    original, _sre.compile = _sre.compile, note_pattern
    import dataclasses

    dataclasses.exec = note_method
    from _pytest import config, junitxml

    config.get_config()
    junitxml.bin_xml_escape("")
    for name in ("pytest", "pdb", "xdist.plugin", "xdist.dsession"):
        __import__(name)
    for name, module in list(sys.modules.items()):
        spec = getattr(module, "__spec__", None)
        if spec and spec.name == name and str(spec.origin).endswith(".py"):
            code = spec.loader.get_code(name)
            modules[name] = spec.origin, spec.submodule_search_locations, keep(code)
    store[:8] = keep((PYTHON, modules, patterns, methods)).to_bytes(8, "big")
    os.makedirs(os.path.dirname(STORE), exist_ok=True)
    with open(draft := f"{STORE}.{os.getpid()}", "wb") as file:
        file.write(store)
    os.replace(draft, STORE)


if __name__ == "__main__":
    _store()
elif _is_pytest():
    _use()
