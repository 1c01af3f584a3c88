"""Finds the files below a folder."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path


def files_below(folder: str, walked: set[str], on_error: Callable[[OSError], object]) -> Iterator[str]:
    """Yields the files and the broken links. `walked` has the real paths of folders to leave out, and gains the others.

    Links come last, so that a folder is read once, under its own name.
    """
    roots = [folder]
    for root in roots:
        for parent, folders, names in os.walk(root, onerror=on_error):
            if (real := os.path.realpath(parent)) in walked:
                folders.clear()
                continue
            walked.add(real)
            folders.sort()
            roots += [str(link) for name in folders if (link := Path(parent, name)).is_symlink()]
            files = (Path(parent, name) for name in sorted(names))
            yield from (str(file) for file in files if file.is_file() or not file.exists())
