"""Keeping the garbage collector out of bulk work."""

import gc


class collector_paused:
    """Reading a large graph makes millions of objects and no garbage; scanning them would nearly double the time."""

    def __enter__(self) -> None:
        self._was_enabled = gc.isenabled()
        gc.disable()

    def __exit__(self, *_: object) -> None:
        if self._was_enabled:
            gc.enable()
