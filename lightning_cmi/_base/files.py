"""The one function through which the package writes its files.

The callbacks' final states, the reports and the studies all end here. A reader never sees a file
that is half written, and a write that fails leaves the earlier file as it was.
"""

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
        raise _explained(error, path) from error


def _explained(error: OSError, path: str) -> OSError:
    """The same error, with a message that names the file and says what to do."""
    # A built-in class, such as PermissionError, is kept. A library's may need other arguments.
    kind = type(error) if type(error).__module__ == "builtins" else OSError
    explained = kind(
        f"{path} could not be written ({error.strerror or error}). Any earlier file of that name "
        "is unchanged. Free some space, or choose a place where you may write."
    )
    explained.errno = error.errno
    return explained


def _write_local(path: Path, content: bytes) -> None:
    """Write a temporary file beside ``path``, and then rename it."""
    if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
        path.write_bytes(content)
        return
    path = path.resolve()  # so that a symbolic link is written through, and not replaced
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
    """Write through fsspec, in a transaction."""
    # In `simplecache::s3://bucket/a::b`, the first `::` chains file systems, and the second is
    # part of a name.
    chain, _, name = url.rpartition("://")
    _, _, protocol = chain.rpartition("::")
    name_before_colons, _, _ = name.partition("::")
    filesystem, _ = fsspec.core.url_to_fs(f"{chain}://{name_before_colons}")
    path = filesystem._strip_protocol(f"{protocol}://{name}")
    if isinstance(filesystem, LocalFileSystem):
        _write_local(Path(path), content)
        return
    folder, _, _ = path.rpartition("/")
    filesystem.makedirs(folder, exist_ok=True)
    with filesystem.transaction, filesystem.open(path, "wb") as file:
        file.write(content)
