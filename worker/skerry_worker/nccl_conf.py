"""NCCL's settings, from wherever it would take them: the environment, then its two files."""

from collections.abc import Mapping
from pathlib import Path

SYSTEM_CONF = Path("/etc/nccl.conf")


def from_files(
    environ: Mapping[str, str], system: Path = SYSTEM_CONF
) -> dict[str, tuple[str, Path]]:
    """Each setting, and the file that it stands in. As in NCCL, the first that is read wins."""
    own = Path(environ.get("NCCL_CONF_FILE") or Path(environ.get("HOME", "/"), ".nccl.conf"))
    settings: dict[str, tuple[str, Path]] = {}
    for path in (own, system):
        try:
            lines = path.read_text(errors="replace").splitlines()
        except OSError:
            continue
        for line in lines:
            key, equals, value = line.partition("=")
            if equals and not key.startswith("#"):
                settings.setdefault(key.strip(), (value.strip(), path))
    return settings


def socket_ifname(environ: Mapping[str, str]) -> str | None:
    key = "NCCL_SOCKET_IFNAME"
    return environ.get(key) or from_files(environ).get(key, (None,))[0]


def matching(pattern: str, interfaces: Mapping[str, str | None]) -> list[str]:
    """By NCCL's syntax: a list of prefixes, `=` for whole names, `^` to exclude them instead."""
    exclude = pattern.startswith("^")
    pattern = pattern.removeprefix("^")
    exact = pattern.startswith("=")
    words = [word.partition(":")[0] for word in pattern.removeprefix("=").split(",") if word]
    names = [
        name
        for name in interfaces
        if exclude != any(name == word if exact else name.startswith(word) for word in words)
    ]
    return sorted(names, key=lambda name: (name not in words, name == "lo"))
