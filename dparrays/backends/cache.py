"""Compiled kernels on disk. An entry that is missing, damaged or unwritable only costs time."""

from __future__ import annotations

import contextlib
import functools
import gc
import hashlib
import json
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple

from ..language.fingerprints import COMPILER_PARTS
from ..planning.launch import Launch
from .interrupts import uninterrupted
from .shutdown import this_thread

SUFFIX = ".kernel"
_UNFINISHED = SUFFIX + "-part"  # left behind only by a process that was killed
LIMIT_BYTES = 256 << 20
_DIGEST_BYTES = 32
_TURN_SECONDS = 5e-5

compile_lock = threading.RLock()  # the compilers keep global state


class Binary(NamedTuple):
    """SPIR-V, PTX, or a device's machine code."""

    entry: str
    code: bytes
    local_bytes: int = 0
    written: int = 0  # a bit for each argument through which a user's kernel may write


class Entry(NamedTuple):
    toolchain: str
    signature: str
    binary: Binary


class _Activity(threading.local):
    compiled = 0  # kernels this thread has compiled


activity = _Activity()


def folder() -> Path:
    if chosen := os.environ.get("DPARRAYS_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "dparrays"


def entries() -> list[Path]:
    return sorted(folder().glob("*" + SUFFIX))


@functools.cache
def toolchain(language: str, *packages: str) -> str:
    """Names a compiler by the versions of its packages."""

    def installed(package: str) -> str:
        try:
            return f"{package}={version(package)}"
        except PackageNotFoundError:
            return f"{package}=none"

    return " ".join([language, *map(installed, packages)])


def _path(launch: Launch, toolchain: str) -> Path:
    """A kernel has an entry for each stage of compilation."""
    parts = f"{_source_digest()} {launch.signature}", toolchain
    return folder() / ("-".join(hashlib.sha256(part.encode()).hexdigest()[:32] for part in parts) + SUFFIX)


def count_kernels(paths: Iterable[Path]) -> int:
    return len({path.name.partition("-")[0] for path in paths})


def lacking(launches: Iterable[Launch]) -> list[Launch]:
    """Those of which no stage is stored."""
    stored = set()
    with contextlib.suppress(OSError):
        stored = {name.partition("-")[0] for name in os.listdir(folder())}
    return [launch for launch in launches if _path(launch, "").name.partition("-")[0] not in stored]


def find(launch: Launch, toolchain: str) -> Binary | None:
    entry = read(_path(launch, toolchain))
    return entry and entry.binary


def store(launch: Launch, toolchain: str, binary: Binary) -> None:
    with contextlib.suppress(OSError):
        _write(path := _path(launch, toolchain), Entry(toolchain, launch.signature, binary))
        _trimmer.after_writing(path.stat().st_size)


def fetch(launch: Launch, toolchain: str, compile_kernel: Callable[[Launch], Binary]) -> Binary:
    """The code for a launch: from the cache, or else compiled and then stored."""
    if binary := find(launch, toolchain):
        return binary
    with this_thread.exit_deferred, compile_lock, uninterrupted(), _short_turns(), no_collections():
        binary = compile_kernel(launch)
    activity.compiled += 1
    store(launch, toolchain, binary)
    return binary


@contextlib.contextmanager
def _short_turns() -> Iterator[None]:
    """A compile keeps Python busy. Other threads would wait 5 ms for it after each call of a driver."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, _TURN_SECONDS))
    try:
        yield
    finally:
        sys.setswitchinterval(usual + 1e-9)  # it rounds down to microseconds


@contextlib.contextmanager
def no_collections() -> Iterator[None]:
    """Compiling and planning make many objects that last. Searching those for cycles would slow them down."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def read(path: Path) -> Entry | None:
    """An entry is a SHA-256 of its name and the rest, a line of JSON, and the code."""
    try:
        status = path.stat()
        if status.st_uid not in (os.getuid(), 0) or status.st_mode & 0o022:  # others could have written it
            return None
        data = path.read_bytes()
    except OSError:
        return None
    body = data[_DIGEST_BYTES:]
    if data[:_DIGEST_BYTES] != _checksum(path, body):
        return None
    header, code = body.split(b"\n", 1)
    toolchain, signature, entry, *facts = json.loads(header)
    return Entry(toolchain, signature, Binary(entry, code, *facts))


def _checksum(path: Path, body: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + body).digest()


def _write(path: Path, entry: Entry) -> None:
    header = [entry.toolchain, entry.signature, entry.binary.entry, *entry.binary[2:]]
    body = json.dumps(header).encode() + b"\n" + entry.binary.code
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=_UNFINISHED)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(_checksum(path, body) + body)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


class _Trimmer:
    """Listing a full cache takes as long as a small compile, so it leaves room for many entries."""

    room = 0

    def after_writing(self, size: int) -> None:
        self.room = min(self.room, slack := LIMIT_BYTES // 16) - size
        if self.room >= 0:
            return
        self.room, kept = slack, 0
        with os.scandir(folder()) as files:
            found = [(file.stat(), file.path) for file in files if file.name.endswith((SUFFIX, _UNFINISHED))]
        for status, path in sorted(found, key=lambda pair: -pair[0].st_mtime):
            kept += status.st_size
            if kept > LIMIT_BYTES - slack:
                Path(path).unlink(missing_ok=True)


_trimmer = _Trimmer()


@functools.cache
def _source_digest() -> str:
    """Of the compiler. A kernel's own code, and all that it uses, is in its launch's signature."""
    digest, package = hashlib.sha256(sys.version.encode()), Path(__file__).parents[1]
    for path in [
        *sorted(p for part in COMPILER_PARTS for p in (package / part).rglob("*.py")),
        package / "dtypes.py",
    ]:
        digest.update(path.read_bytes())
    return digest.hexdigest()
