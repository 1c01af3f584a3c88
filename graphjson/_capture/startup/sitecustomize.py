"""Python runs this as it starts, in every process of `graphjson capture -- COMMAND`."""

import atexit
import importlib
import json
import os
import sys


def _complain(scratch: str, error: Exception) -> None:
    """Another Python, such as a launcher's, matters only if it has used a library that is watched."""
    if ("torch" in sys.modules or "cudnn" in sys.modules) and os.access(scratch, os.W_OK):
        message = f"{sys.executable} was not watched, since graphjson does not load there: {error!r}"
        with open(f"{scratch}/{os.urandom(8).hex()}.events", "w") as file:  # noqa: PTH123
            print(json.dumps({"kind": "fault", "time": 0, "message": message}), file=file)


def _start() -> None:
    if shared := os.environ.get("GRAPHJSON_CAPTURE"):
        settings = json.loads(shared)
        try:
            from graphjson._capture.journal import Settings
            from graphjson._capture.process import Watch

            atexit.register(Watch(Settings(*settings)).close)
        except Exception as error:
            atexit.register(_complain, settings[1], error)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if entry != __file__.rpartition(os.sep)[0]]
    _start()
    # The environment's own file of this name runs as before. If there is none, `site` expects this very ImportError.
    del sys.modules[__name__]
    importlib.import_module(__name__)
