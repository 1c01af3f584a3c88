"""Finds NVIDIA's wheels, and has pip fetch a missing one into the user's cache. The environment is never changed."""

import os
import sys
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from graphjson._backends.errors import InstallationError
from graphjson._diagnostics import printable
from graphjson._verify.known_bugs import parse_version

#: For each library: its name for people, its package for CUDA 13, and about how many MB it takes on disk.
_LIBRARIES = {
    "cudnn": ("cuDNN", "nvidia-cudnn-cu13", 1000),
    "nvrtc": ("NVRTC", "nvidia-cuda-nvrtc", 200),
    "cublasLt": ("cuBLAS", "nvidia-cublas", 800),
    "cudart": ("the CUDA runtime", "nvidia-cuda-runtime", 5),
}
_LIBRARY_FOLDERS = (".", "lib", "lib64", "cudnn/lib", "nvidia/*/lib")


def cache_home() -> Path | None:
    root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    return root / "graphjson" if root.is_absolute() else None


def library_in(folder: Path, name: str) -> Path | None:
    """Returns the library of this file name in a folder that holds it, a toolkit or installed wheels."""
    found = (path for inner in _LIBRARY_FOLDERS for path in sorted(folder.glob(f"{inner}/{name}")))
    return next(found, None)


class Wheel(NamedTuple):
    package: str
    #: The leading numbers of the version, as in `9.15`.
    version: str
    title: str
    megabytes: int

    @classmethod
    def of(cls, library: str, cuda: int, version: str = "") -> "Wheel":
        name, package, megabytes = _LIBRARIES[library]
        package = package if cuda == 13 else f"{package.removesuffix('-cu13')}-cu{cuda}"
        title = " ".join(filter(None, (name, version, f"for CUDA {cuda}")))
        return cls(package, version or str(cuda), title, megabytes)

    @property
    def _store(self) -> Path | None:
        name = self.package.removeprefix("nvidia-").removesuffix("-cu13")
        name += f"-{sys.implementation.cache_tag}" * name.endswith("frontend")  # it is built for one Python
        return (home := cache_home()) and home / name

    def find(self) -> Path | None:
        """Returns the folder that it is installed in: the environment's, or else the newest that was fetched."""
        folders = [str(folder) for folder in self._store.glob("[0-9]*")] if self._store else []
        fetched = metadata.distributions(name=self.package, path=folders)
        newest_first = sorted(fetched, key=lambda wheel: parse_version(wheel.version) or (), reverse=True)
        for wheel in (*metadata.distributions(name=self.package), *newest_first):
            if f"{wheel.version}.".startswith(f"{self.version}."):
                return Path(str(wheel.locate_file("")))
        return None

    def fetch(self) -> Path:
        from graphjson._os.stopping import run_command, scratch_folder

        if not (store := self._store):
            raise InstallationError(f"there is no cache folder to fetch {self.title} into; set XDG_CACHE_HOME")
        notice = f"fetching {self.title} with pip, once, into {store}: up to about {self.megabytes} MB on disk"
        print(printable(notice), file=sys.stderr, flush=True)
        store.mkdir(parents=True, exist_ok=True)
        # A fetch that is cut short must not look like a release, so the folder gets its name last.
        with scratch_folder(store, "partial-") as partial:
            draft, wanted = partial / "wheel", f"{self.package}=={self.version}.*"
            command = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps"]
            command += ["--no-compile", "--only-binary", ":all:", "--target", str(draft), wanted]
            status, output = run_command(command, environment={"TMPDIR": str(partial)})  # pip downloads into it
            if status:
                printed = output.decode(errors="replace")
                cause = "\n".join(line for line in printed.splitlines() if line.startswith("ERROR")) or printed.strip()
                advice = f"from a machine that can, unpack {wanted} into {store / self.version}"
                raise InstallationError(f"pip could not fetch {self.title}; {advice}. {cause}")
            (wheel,) = metadata.distributions(name=self.package, path=[str(draft)])
            folder = store / wheel.version
            try:
                draft.rename(folder)
            except OSError:
                if not folder.is_dir():  # otherwise another process was faster
                    raise
        return folder


class NotFetched(InstallationError):
    """A process that may not fetch lacks the wheel that is the one argument."""

    def __str__(self) -> str:
        return f"{self.args[0].title} is not installed, and pip will fetch it when it is first needed"
