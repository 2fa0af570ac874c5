"""Check that the job will have every package that the user's code is sure to import."""

import ast
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from tapetrain.base import console
from tapetrain.base.errors import InputError
from tapetrain.base.masking import masked

_IN_THE_IMAGE = {"sys_platform": "linux", "platform_system": "Linux"}
_OPTION = re.compile(r"--(hash|(extra-)?index-url|trusted-host|pre|no-index|(no|only|prefer)-binary)|-i")


def check(functions: Iterable[tuple[Path, str]], lists: Collection[Path], uploaded: set[Path], folder: Path) -> None:
    """`functions` has each file with the function that the job calls, and `lists` the requirements.txt files."""
    lines = [line for file in lists for line in _lines(file, uploaded)]
    provided, untraced = _modules_of(lines)
    provided |= _modules_of(["tapetrain"])[0] | sys.stdlib_module_names
    provided |= {part.partition(".")[0] for path in uploaded for part in path.relative_to(folder).parts}
    for path, function in functions:
        imported = {name.partition(".")[0] for name in _sure_imports(path, function, path.parent, set())}
        if not (missing := sorted(imported - provided)):
            continue
        fault = f"{path.name} imports {console.some(missing)}, which tapetrain's image lacks"
        if not untraced:
            raise InputError(
                f"{fault}. Name the package in {path.with_name('requirements.txt')}, even if your own image has it."
            )
        console.warn(f"{fault}. The job fails unless {console.some(untraced)} brings it.")


def _lines(file: Path, uploaded: set[Path]) -> Iterator[str]:
    for line in file.read_text("utf-8-sig", "replace").splitlines():
        line = re.sub(r"(^|\s)#.*|\s--hash.*|\\$", "", line).strip()
        if not line or _OPTION.match(line):
            continue
        # A line such as "-r base.txt" or "./wheels/a.whl" needs that file in the job.
        path = file.parent / line.split()[-1]
        if re.match(r"-|.*[./]", line) and path.exists() and not any(it.is_relative_to(path) for it in uploaded):
            raise InputError(f"{file} needs {path}, which is not uploaded. Give a folder that holds both as --code.")
        yield line


def _modules_of(lines: Iterable[str]) -> tuple[set[str], list[str]]:
    """The modules that these requirements bring, by the packages on this machine, and those that it cannot trace."""
    names, untraced = set[str](), []
    waiting = [(line, "") for line in lines]  # Each with the extra that it is read for.
    seen = set(waiting)
    while waiting:
        line, extra = waiting.pop()
        try:
            wanted = Requirement(line)
            if wanted.marker and not wanted.marker.evaluate(_IN_THE_IMAGE | {"extra": extra}):
                continue
            names.add(canonicalize_name(wanted.name))
            needs = {(it, part) for it in metadata.requires(wanted.name) or () for part in ("", *wanted.extras)}
            waiting += needs - seen
            seen |= needs
        except (InvalidRequirement, metadata.PackageNotFoundError):
            untraced.append(masked(line))
    owners = metadata.packages_distributions()
    modules = {module for module in owners if names.intersection(map(canonicalize_name, owners[module]))}
    return modules | {name.replace("-", "_") for name in names}, untraced


def _sure_imports(path: Path, function: str, root: Path, seen: set[Path]) -> Iterator[str]:
    """What a file and its neighbours import as they load, and what `function` does, outside any `if` or `try`."""
    seen.add(path)
    body = ast.parse(path.read_bytes()).body
    called = [node for node in body if isinstance(node, ast.FunctionDef) and node.name == function]
    for node in body + [statement for definition in called for statement in definition.body]:
        names, start = [], root
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
            start = path.parents[node.level - 1] if node.level else root
        for name in names:
            if start is root:
                yield name
            place = start
            for part in name.split("."):
                place /= part
                for file in (place / "__init__.py", place.with_name(f"{part}.py")):
                    if file.is_file() and file not in seen:
                        yield from _sure_imports(file, "", root, seen)
