"""Installs a package from conda-forge, once for each user and without root.

The download runs in a child process (this module, as a script), which can be given a deadline and a
umask of its own, and which works whether or not the caller has an event loop running.
"""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from rollouts.errors import CoppiceError
from webapp.local.support import exclusively, make_enterable, system_folder, tell

INSTALL_SECONDS = 900


def programs_folder() -> Path:
    if os.geteuid() == 0:
        # Root's own cache is closed to the user who runs Postgres.
        return system_folder() / "programs"
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "coppice" / "programs"


def conda_programs(package: str, major: int, alternative: str) -> Path:
    """The `bin` folder of a package, fetched if need be. `alternative` is the advice should that fail."""
    prefix = programs_folder() / f"{package}-{major}"
    complete = prefix / ".complete"
    if complete.exists():
        return prefix / "bin"
    try:
        make_enterable(prefix.parent)
        with exclusively(prefix.with_suffix(".lock"), f"downloading {package}", INSTALL_SECONDS):
            if not complete.exists():
                tell(f"Downloading {package} from conda-forge into {prefix}. This happens once.")
                shutil.rmtree(prefix, ignore_errors=True)
                install_package(f"{package} {major}.*", prefix)
                complete.touch()
    except (OSError, CoppiceError) as error:
        raise CoppiceError(
            f"{package} {major} is not installed, and fetching it from conda-forge failed: {error}\n"
            f"Check the network connection, or {alternative}."
        ) from error
    return prefix / "bin"


def install_package(spec: str, prefix: Path) -> None:
    channel = os.environ.get("COPPICE_CONDA_CHANNEL") or "conda-forge"
    with tempfile.TemporaryDirectory(dir=prefix.parent, prefix=".download-") as downloads:
        try:
            child = subprocess.run(
                [sys.executable, "-P", "-m", __name__, channel, spec, prefix, downloads],
                cwd=Path(__file__).parents[2],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                text=True,
                umask=0o022,
                timeout=INSTALL_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise CoppiceError(f"it took more than {INSTALL_SECONDS} s") from None
    if child.returncode != 0:
        raise CoppiceError(child.stdout.strip() or f"the installer ended with status {child.returncode}")


async def _install(channel: str, spec: str, prefix: Path, downloads: Path) -> None:
    import rattler

    gateway = rattler.Gateway(cache_dir=downloads / "index", show_progress=True)
    records = await rattler.solve(
        [channel], [spec], gateway=gateway, virtual_packages=rattler.VirtualPackage.detect()
    )
    tell(f"Fetching {len(records)} packages, {sum(record.size or 0 for record in records) / 1e6:.0f} MB.")
    await rattler.install(records, prefix, cache_dir=downloads / "packages", execute_link_scripts=False)


if __name__ == "__main__":
    try:
        asyncio.run(_install(sys.argv[1], sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4])))
    except Exception as failure:  # rattler's errors share no base class.
        print(failure)
        sys.exit(1)
