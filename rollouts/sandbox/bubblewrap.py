"""What a sandbox sees of the host, as arguments for bubblewrap."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from rollouts.errors import CoppiceError
from rollouts.sandbox.interpreter import Interpreter

NOBODY = 65534
WORK = Path("/sandbox/work")
SCRATCH = Path("/sandbox/scratch")
LAUNCHER = Path("/run/coppice/launcher.py")
GATEWAY = Path("/run/coppice/gateway")
SYSTEM = [Path("/", name) for name in ("usr", "bin", "sbin", "lib", "lib32", "lib64", "nix/store")]
# The rest of /etc can hold credentials, such as those of a package index.
ETC = (
    *("alternatives", "ld.so.cache", "ld.so.conf", "ld.so.conf.d", "localtime", "os-release", "mime.types"),
    *("passwd", "group", "hosts", "nsswitch.conf", "protocols", "services", "fonts", "java*", "python3*"),
    *("ssl/certs", "ssl/openssl.cnf", "pki/tls/certs", "pki/ca-trust"),
)
OWN = (WORK.parent, LAUNCHER.parent, Path("/proc"), Path("/dev"))


def namespaces(*, user: int | None, network: bool) -> list[str]:
    """With a `user`, the launcher stays root and keeps just what it needs to start the command as that user."""
    arguments = ["--unshare-ipc", "--unshare-pid", "--unshare-uts", "--unshare-cgroup-try"]
    arguments += ["--as-pid-1", "--die-with-parent", "--hostname", "localhost", "--cap-drop", "ALL"]
    arguments += (
        ["--unshare-user"] if user is None else ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    )
    return arguments + (["--ro-bind-try", *["/etc/resolv.conf"] * 2] if network else ["--unshare-net"])


def read_only_view(interpreter: Interpreter, mounts: Sequence[Path]) -> list[str]:
    """The part that is the same for every command of a sandbox."""
    etc = [path for pattern in ETC for path in Path("/etc").glob(pattern)]
    wanted = {path for path in (*SYSTEM, *etc, *interpreter.folders, *mounts) if path.exists()} - {Path("/")}
    shown = sorted(path for path in wanted if not wanted.intersection(path.parents))
    arguments: list[object] = []
    for path in shown:
        arguments += [*_parents(path), "--ro-bind", path, path]
    for link in interpreter.links():
        if not wanted.intersection(link.parents):
            arguments += [*_parents(link), "--symlink", link.resolve(), link]
    for hidden in _service_home_within(shown):
        arguments += ["--tmpfs", hidden]
        for built in (each for each in interpreter.folders if each.is_relative_to(hidden)):
            arguments += [*_parents(built), "--ro-bind", built, built]
        arguments += ["--remount-ro", hidden]
    launcher = Path(__file__).with_name(LAUNCHER.name)
    return [str(each) for each in (*arguments, *_parents(LAUNCHER), "--ro-bind", launcher, LAUNCHER)]


def whole_view(read_only: Sequence[str], work: Path, scratch: Path, gateway: Path | None) -> list[str]:
    """Every writable place is a folder on disk: a tmpfs would hold memory that no process accounts for."""
    arguments: list[object] = ["--proc", "/proc", "--dev", "/dev", "--bind", scratch / "tmp", "/dev/shm"]
    arguments += ["--bind", scratch / "tmp", "/tmp", *_parents(WORK)]
    arguments += ["--bind", work, WORK, "--bind", scratch, SCRATCH]
    arguments += [*read_only, *(["--ro-bind", gateway, GATEWAY] if gateway else [])]
    return [str(each) for each in (*arguments, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/")]


def checked_mount(mount: str) -> Path:
    path = Path(os.path.normpath(os.path.expanduser(mount)))  # noqa: PTH111 (pathlib raises for a stranger)
    if not os.access(path, os.R_OK):
        raise CoppiceError(f"The mount '{mount}' does not exist on this worker, or cannot be read.")
    if Path("/tmp").is_relative_to(path) or any(
        path.is_relative_to(own) or own.is_relative_to(path) for own in OWN
    ):
        raise CoppiceError(f"The mount '{mount}' would cover the sandbox's own folders. Name a narrower one.")
    if path.resolve().is_relative_to(service_home()):
        raise CoppiceError(f"The mount '{mount}' lies in COPPICE_HOME, which no sandbox may see.")
    return path


def _parents(path: Path) -> Iterator[object]:
    # Left to itself, bubblewrap may make them private to root.
    for parent in reversed(path.parents[:-1]):
        yield from ("--dir", parent)


def service_home() -> Path:
    return Path(os.environ.get("COPPICE_HOME") or "~/.coppice").expanduser().resolve()


def _service_home_within(shown: Sequence[Path]) -> list[Path]:
    home = service_home()
    if not home.is_dir():
        return []
    return [path / home.relative_to(path.resolve()) for path in shown if home.is_relative_to(path.resolve())]
