"""Where a download goes: a folder here, or one at any URI that fsspec knows."""

import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from skerry.faults import SkerryError

Target = str | os.PathLike[str]

URI = re.compile(r"[a-z][a-z0-9+.:-]+:/", re.IGNORECASE)
"""With one slash too, which is what `Path` leaves of two."""


def located(target: Target) -> Path | str:
    """A path on this machine, or else a URI."""
    name = os.fspath(target).removeprefix("file://")
    if not URI.match(name):
        return Path(name).expanduser()
    if "://" not in name:
        raise SkerryError(f"{name} is neither a path nor a URI. Give a URI as text, with ://.")
    return name


def place_at(target: Target) -> "Place":
    where = located(target)
    return Folder(where) if isinstance(where, Path) else RemoteFolder(where)


def draft_name() -> str:
    return f".{secrets.token_hex(8)}.part"


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def at(self, name: str = "") -> Path:
        return self.path / name

    def check(self) -> None:
        """Raises unless files can be written here."""
        path = self.path.absolute()
        nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
        if nearest.is_file():
            raise SkerryError(f"{nearest} is a file. Give the name of a folder.")
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise SkerryError(f"{nearest} is not a folder that you can write to.")

    def files(self, inside: str = "") -> list[str]:
        """Not those of a folder that is a link, since they belong elsewhere."""
        if not self.at(inside).is_dir() or (inside and self.at(inside).is_symlink()):
            return []
        return [
            Path(inside, f.name).as_posix() for f in self.at(inside).iterdir() if not f.is_dir()
        ]

    def read(self, name: str, most: int) -> bytes:
        if not self.at(name).is_file():
            return b""
        with self.at(name).open("rb") as file:
            return file.read(most)

    def put(self, file: Path, name: str) -> None:
        """Takes a file from `scratch`."""
        self.at(name).parent.mkdir(parents=True, exist_ok=True)
        file.replace(self.at(name))

    def move(self, name: str, to: str) -> None:
        self.put(self.at(name), to)

    def remove(self, name: str) -> None:
        if self.at(name).is_dir():
            shutil.rmtree(self.at(name))
        else:
            self.at(name).unlink(missing_ok=True)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A path at which to make a file for `put`."""
        draft = self.at(draft_name())
        try:
            yield draft
        finally:
            draft.unlink(missing_ok=True)


class RemoteFolder:
    def __init__(self, uri: str) -> None:
        self.uri = uri
        with self._errors():
            import fsspec  # late, since the base install has none

            self._files, root = fsspec.url_to_fs(uri)
            self._root = root.rstrip("/")

    def at(self, name: str = "") -> str:
        return f"{self.uri.rstrip('/')}/{name}" if name else self.uri

    def check(self) -> None:
        with self.scratch() as file:
            file.touch()
            self.put(file, trial := draft_name())
        self.remove(trial)

    def files(self, inside: str = "") -> list[str]:
        with self._errors(), suppress(FileNotFoundError):
            self._files.invalidate_cache()
            found = self._files.ls(self._key(inside), detail=True)
            names = [each["name"].rpartition("/")[2] for each in found if each["type"] == "file"]
            return [Path(inside, name).as_posix() for name in names if name]
        return []

    def read(self, name: str, most: int) -> bytes:
        with self._errors(), self._files.open(self._key(name), "rb") as file:
            return file.read(most)

    def put(self, file: Path, name: str) -> None:
        with self._errors():
            self._make_room(name)
            self._files.put_file(str(file), self._key(name))

    def move(self, name: str, to: str) -> None:
        with self._errors():
            self._make_room(to)
            self._files.mv(self._key(name), self._key(to))

    def remove(self, name: str) -> None:
        with self._errors(), suppress(FileNotFoundError):
            self._files.rm(self._key(name), recursive=True)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="skerry-") as folder:
            yield Path(folder, "file")

    def _key(self, name: str) -> str:
        return f"{self._root}/{name}".removesuffix("/")

    def _make_room(self, name: str) -> None:
        # An object store has no folders, and would create a bucket whose name was mistyped.
        if not self._files.async_impl:
            self._files.makedirs(self._key(name).rpartition("/")[0], exist_ok=True)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except ImportError as error:
            scheme = self.uri.partition(":")[0]
            package = "s3fs" if scheme in ("s3", "s3a") else f"'fsspec[{scheme}]'"
            message = f"{self.uri} needs more packages. To install:\n  pip install {package}"
            raise SkerryError(message) from error
        except Exception as error:  # each file system has errors of its own
            cause = str(error).rstrip(".") or type(error).__name__
            raise SkerryError(f"{self.uri} cannot be written to: {cause}.") from error


Place = Folder | RemoteFolder
