"""Finds the cuDNN that a user names: the installed one, one in a folder, or a version that pip fetches once."""

import os
import sys
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from graphjson._backends.cudnn.frontend.libraries import InstallationError
from graphjson._backends.cudnn.storage.cache import cache_home
from graphjson._diagnostics import printable
from graphjson._os.stopping import run_command, scratch_folder
from graphjson._verify.known_bugs import Version, parse_version

#: The first version with a wheel for CUDA 13. An earlier one cannot be asked.
OLDEST_ASKED = (9, 12, 0)
_PACKAGE = "nvidia-cudnn-cu13"
_LIBRARY_FOLDERS = (".", "lib", "lib64", "cudnn/lib", "nvidia/cudnn/lib")


class Release(NamedTuple):
    """With neither field, this is the cuDNN that graphjson loads by itself."""

    folder: Path | None = None
    #: The version, if it is too old to be asked. Only the table of known bugs then speaks for it.
    too_old: Version | None = None


def find_release(name: str | os.PathLike[str] | None) -> Release:
    """Raises InstallationError if `name` is neither a version that pip can fetch nor a folder that holds a cuDNN."""
    if name is None:
        return Release()
    if not isinstance(name, str) or not (version := parse_version(name)):
        return Release(_library_folder(Path(name)))
    if version < OLDEST_ASKED:
        return Release(too_old=version)
    if not (home := cache_home()):
        raise InstallationError(f"there is no cache folder to fetch cuDNN {name} into; set XDG_CACHE_HOME")
    return Release(_library_folder(_present(name, home / "cudnn") or _fetch(name, home / "cudnn")))


def _library_folder(folder: Path) -> Path:
    for inner in _LIBRARY_FOLDERS:
        if (folder / inner / "libcudnn.so.9").exists():
            return (folder / inner).resolve()
    raise InstallationError(f"{folder} is neither a version, such as 9.15, nor a folder that holds libcudnn.so.9")


def _present(version: str, store: Path) -> Path | None:
    """Returns where a wheel of this version is: the installed one, or else the newest of those fetched."""
    fetched = metadata.distributions(name=_PACKAGE, path=[str(folder) for folder in store.glob("[0-9]*")])
    newest_first = sorted(fetched, key=lambda wheel: parse_version(wheel.version) or (), reverse=True)
    for wheel in (*metadata.distributions(name=_PACKAGE), *newest_first):
        if f"{wheel.version}.".startswith(f"{version}."):
            return Path(str(wheel.locate_file("")))
    return None


def _fetch(version: str, store: Path) -> Path:
    size = "a download of 350 MB or more, and 450 to 900 MB on disk"
    notice = f"fetching cuDNN {version} with pip, once, into {store}: {size}"
    print(printable(notice), file=sys.stderr, flush=True)
    store.mkdir(parents=True, exist_ok=True)
    # A fetch that is cut short must not look like a release, so the folder gets its name last.
    with scratch_folder(store, "partial-") as partial:
        draft = partial / "wheel"
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps"]
        command += ["--only-binary", ":all:", "--target", str(draft), f"{_PACKAGE}=={version}.*"]
        status, output = run_command(command, environment={"TMPDIR": str(partial)})  # pip downloads into that folder
        if status:
            printed = output.decode(errors="replace")
            cause = "\n".join(line for line in printed.splitlines() if line.startswith("ERROR")) or printed.strip()
            raise InstallationError(f"pip could not fetch cuDNN {version}; give a folder that holds it. {cause}")
        (wheel,) = metadata.distributions(name=_PACKAGE, path=[str(draft)])
        folder = store / wheel.version
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():  # otherwise another process was faster
                raise
    return folder
