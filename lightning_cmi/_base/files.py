"""The one function through which the package writes its files."""

import os
import shutil
from pathlib import Path
from uuid import uuid4

import fsspec
from fsspec.implementations.local import LocalFileSystem


def write_file(path: str | os.PathLike[str], content: bytes) -> None:
    """Write a file atomically, and make its folder if there is none.

    ``path`` is a URL for fsspec if it has ``://`` in it. Any other is a local path, and is taken
    literally: fsspec would read ``::`` and ``*`` in a folder's name as its own syntax.

    Raises:
        OSError: If the file cannot be written, as on a full disk.
    """
    path = os.fspath(path)
    try:
        if "://" in path:
            _write_url(path, content)
        else:
            _write_local(Path(path).expanduser(), content)
    except OSError as error:
        message = (
            f"{path} could not be written ({error.strerror or error}). Any earlier file of that name "
            "is unchanged. Free some space, or choose a place where you may write."
        )
        # Such as PermissionError stays what it is. A library's own class may need other arguments.
        kind = type(error) if type(error).__module__ == "builtins" else OSError
        explained = kind(message)
        explained.errno = error.errno
        raise explained from error


def _write_local(path: Path, content: bytes) -> None:
    if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
        path.write_bytes(content)
        return
    path = path.resolve()  # a symbolic link stays one
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid4().hex}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # some file systems report a full disk only now
        if path.exists():
            shutil.copymode(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _write_url(url: str, content: bytes) -> None:
    # In `simplecache::s3://bucket/a::b`, the first `::` chains file systems, and the second is
    # part of a name.
    chain, _, name = url.rpartition("://")
    filesystem, _ = fsspec.core.url_to_fs(f"{chain}://{name.partition('::')[0]}")
    path = filesystem._strip_protocol(f"{chain.rpartition('::')[2]}://{name}")
    if isinstance(filesystem, LocalFileSystem):
        _write_local(Path(path), content)
        return
    filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
    with filesystem.transaction, filesystem.open(path, "wb") as file:
        file.write(content)
