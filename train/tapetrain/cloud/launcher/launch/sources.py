"""Where each channel comes from: an S3 URI as it is, or local files and the URI that they will have."""

import ast
import hashlib
import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from tapetrain.backbones.published import FILE, find_weights
from tapetrain.base import console, model_places
from tapetrain.base.errors import InputError
from tapetrain.base.job_files import CLASS_FILES, KERAS_FILE
from tapetrain.base.model_places import BUILT_IN_MODELS
from tapetrain.cloud.conventions import requirement_files
from tapetrain.cloud.launcher.launch import packages
from tapetrain.cloud.launcher.launch.code_folder import sort_files
from tapetrain.cloud.launcher.launch.model_files import FILE_SETTINGS, check_local
from tapetrain.cloud.launcher.launch.pictures import Named, files_of
from tapetrain.cloud.s3 import is_uri
from tapetrain.formats.finding import find_sources, suffix_of
from tapetrain.formats.recognising import FORMATS, suffix_by_name
from tapetrain.settings import Settings
from tapetrain.storage.local import LocalFile

DATA_SUFFIXES = tuple(FORMATS)
_MOST_LISTED = 50
Code = dict[str, str]  # Values that name a file, such as net.py:build, each with its setting.


@dataclass(frozen=True)
class Source:
    uri: str
    files: dict[str, Path] = field(default_factory=dict)  # To be uploaded, by their names under the URI.
    objects: dict[str, int] = field(default_factory=dict)  # The sizes of its S3 objects, once they are listed.
    shards: int = 1  # The hosts that it is divided among.

    def sizes(self) -> dict[str, int]:
        return {name: path.stat().st_size for name, path in self.files.items()} | self.objects


def data_source(place: str, input_mode: str, uploads: str, pictures: tuple[Named, ...] = ()) -> Source:
    """The source of a data channel. Local files will go below the S3 folder `uploads`."""
    if not is_uri(place):
        return _local(_archive_files(Path(place)) | files_of(Path(place), pictures), uploads)
    if input_mode != "FastFile" or place.endswith("/"):
        return Source(place)
    if place.lower().endswith(DATA_SUFFIXES):
        raise InputError(f"FastFile mounts a folder, but {place} does not end with a slash. Name the folder, with one.")
    return Source(place + "/")


def backbone_source(backbone: str, uploads: str) -> Source:
    file = find_weights(backbone).file
    assert file
    return _local({FILE: file}, uploads)


def code_source(given: Code, code: str | None, uploads: str) -> tuple[Source | None, dict[str, str]]:
    """Return the code channel, and each given value respelt with its file's path inside that channel."""
    if not given:
        if code:
            raise InputError("--code is for a model of your own. Add --model FILE.py:FUNCTION, or leave it out.")
        return None, {}
    if is_uri(code or "") or any(map(is_uri, given)):
        source, places = _code_in_s3({code_file(value): setting for value, setting in given.items()}, code)
    else:
        source, places = _local_code(given, code, uploads)
    return source, {value: places[code_file(value)] + value.removeprefix(code_file(value)) for value in given}


def code_of(settings: Settings) -> Code:
    values = {name: settings.value_of(name) for name in FILE_SETTINGS}
    return {value: name for name, value in values.items() if value and value not in BUILT_IN_MODELS}


def code_file(value: str) -> str:
    return value if model_places.is_saved_model(value) else value.rpartition(":")[0]


def _code_in_s3(files: dict[str, str], code: str | None) -> tuple[Source, dict[str, str]]:
    """Return the code channel, and each file's path inside it. `files` maps each file to its setting."""
    if not code:
        uri, *others = files
        if others:
            raise InputError(
                f"A job has one code channel, which cannot bring both {uri} and {others[0]}. "
                "Give local files, or an S3 folder that holds both as --code."
            )
        if not uri.endswith(".py") and not model_places.is_one_file(uri):  # A run's folder.
            return Source(uri.rstrip("/") + "/"), {uri: "./"}
        return Source(uri), {uri: uri.rpartition("/")[2]}
    folder = code.rstrip("/") + "/"
    for file, setting in files.items():
        if is_uri(file) and not file.startswith(folder):
            raise InputError(f"--code must be a folder that holds {FILE_SETTINGS[setting]} {file}, but it is {code}.")
    source = Source(folder if any(map(is_uri, files)) else code)
    return source, {file: file.removeprefix(folder) or "./" for file in files}


def _local_code(given: Code, code: str | None, uploads: str) -> tuple[Source, dict[str, str]]:
    paths = {code_file(value): _find(setting, code_file(value), code) for value, setting in given.items()}
    folder = Path(os.path.abspath(code or os.path.commonpath([path.parent for path in paths.values()])))
    files, functions = set[Path](), []
    for value, setting in given.items():
        path = paths[code_file(value)]
        if not path.is_relative_to(folder) or path == folder:
            raise InputError(f"--code must be a folder that holds {FILE_SETTINGS[setting]} {path}, but it is {folder}.")
        function = value.removeprefix(code_file(value)).removeprefix(":")
        files |= _with_imports(path) if function else _with_classes(path)
        check_local(setting, path, function)
        functions += [(path, function)] if function else []
    lists = requirement_files(folder, paths.values())
    files.update(lists)
    others, left_out = sort_files(folder) if code else (set(), [])
    if functions:
        packages.check(functions, lists, files | others, folder)
    source = _local({path.relative_to(folder).as_posix(): path for path in files | others}, uploads)
    _show(source, [path for path in left_out if path not in files], folder)
    return source, {file: path.relative_to(folder).as_posix() for file, path in paths.items()}


def _find(setting: str, file: str, code: str | None) -> Path:
    for place in (Path(code or "", file), Path(file)):
        for path in (place, *(place / inside for inside in model_places.IN_A_FOLDER)):
            if path.is_file():
                return Path(os.path.abspath(path))
    raise InputError(f"{FILE_SETTINGS[setting].capitalize()} is not at {Path(code or '', file)}. Check --{setting}.")


def _local(files: dict[str, Path], uploads: str) -> Source:
    """Give local files a URI named after their hash, so they are sent once and never change under a running job."""
    digest = hashlib.sha256()
    with console.progress("Hashing", sum(path.stat().st_size for path in files.values())) as progress:
        for name, path in sorted(files.items()):
            digest.update(f"{name!a} {path.stat().st_size}\n".encode())
            with path.open("rb") as file:
                while block := file.read(2**22):
                    digest.update(block)
                    progress.advance(len(block))
    return Source(f"{uploads}{digest.hexdigest()[:20]}/", files)


def _archive_files(channel: Path) -> dict[str, Path]:
    """The files that a job would read, by name. Nothing else in the folder leaves this machine."""
    archives = find_sources(channel)
    if channel.is_file():  # It arrives in a folder, where a suffix such as .txt would keep it from being read.
        suffix = "" if suffix_by_name(channel.name) else suffix_of(LocalFile(channel))
        return {channel.name.lstrip(".") + suffix: channel}
    paths = {Path(array.members[0].path) for archive in archives for array in archive.arrays.values()}
    return {path.relative_to(channel).as_posix(): path for path in paths if path.is_file()}


def _with_classes(file: Path) -> set[Path]:
    """A saved model, and the files beside it that list its classes, which older .keras files do not hold."""
    beside = (file.parent / name for name in CLASS_FILES if file.name == KERAS_FILE)
    return {file, *(path for path in beside if path.is_file())}


def _with_imports(file: Path) -> set[Path]:
    """A Python file, and the modules and packages beside it that it imports, directly or not."""
    found, waiting = set(), {file}
    while waiting:
        found.add(path := waiting.pop())
        for name in _imported_names(path):
            beside = [file.with_name(f"{name}.py"), *file.with_name(name).rglob("*.py")]
            waiting |= {module for module in beside if module.is_file()} - found
    return found


def _imported_names(path: Path) -> set[str]:
    try:
        nodes = list(ast.walk(ast.parse(path.read_bytes(), path)))
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path} is not valid Python: {error}.") from None
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level]
    return {module.partition(".")[0] for module in modules}


def _show(source: Source, left_out: list[Path], folder: Path) -> None:
    """List the code that leaves this machine. Very many files are added up by their top folder."""
    sizes: Counter[str] = Counter()
    for name, size in sorted(source.sizes().items()):
        sizes[name if len(source.files) <= _MOST_LISTED else "".join(name.partition("/")[:2])] += size
    title = f"The code to upload is {console.counted(len(source.files), 'file')} from {folder}"
    console.table(title, {name: console.size(size) for name, size in sizes.items()})
    if left_out:
        names = console.some((path.relative_to(folder).as_posix() for path in left_out), _MOST_LISTED)
        console.say(f"Left out, as ignored by git or likely to be secret: {names}.")
