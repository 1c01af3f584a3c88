"""Describes the GPU that plans are compiled for: one in this machine, or one that a device profile describes."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from graphjson._backends.cudnn.frontend import private
from graphjson._backends.cudnn.frontend.gpus import ARCHITECTURES, CARDS, shipped_profile
from graphjson._backends.cudnn.frontend.libraries import frontend, likely_cause, require_compiler
from graphjson._backends.errors import InstallationError, ProfileError
from graphjson._diagnostics import listing
from graphjson._serde.file_kinds import file_kind
from graphjson._verify.known_bugs import Stack, parse_version


@dataclass(frozen=True)
class Target:
    name: str
    #: The compute capability without its dot: 90 for Hopper.
    sm_version: int
    multiprocessors: int
    #: The rest of what a plan may depend on: the profile's text, or the driver's version.
    provenance: str
    #: What ties one of the frontend's graphs to this GPU: a cuDNN handle, or the profile.
    graph_arguments: dict[str, Any] = field(compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.name} (sm_{self.sm_version}, {self.multiprocessors} multiprocessors)"

    @property
    def stack(self) -> Stack:
        """This GPU with the cuDNN that is loaded."""
        return Stack(parse_version(frontend().backend_version_string()), self.sm_version, any_implementation=True)

    def new_graph(self, **context: Any) -> Any:
        return private.new_compiled_graph(frontend(), **self.graph_arguments, **context)


class Profile(NamedTuple):
    name: str
    sm_version: int
    multiprocessors: int
    text: str


def read_profile(target: str) -> Profile:
    """Reads the shipped profile with this name, or the one in the file at this path. It needs no cuDNN."""
    advice = f"give {listing([*CARDS, *ARCHITECTURES], 'or')}, or a file from `graphjson doctor --save-profile`"
    try:
        text = shipped_profile(target) or Path(target).read_bytes()
    except FileNotFoundError:
        raise ProfileError(f"{target} is neither a known GPU nor a file; as a target, {advice}") from None
    except OSError as error:
        raise ProfileError(f"{target}: {error.strerror}; as a target, {advice}") from None
    if kind := file_kind(text):
        raise ProfileError(f"{target} is {kind.name}, not a device profile. {kind.help}")
    try:
        profile = json.loads(text)
        name, sm_version = str(profile["deviceName"]), int(profile["deviceVer"]) // 10
        multiprocessors = int(profile["multiProcessorCount"])
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ProfileError(f"{target} is not a device profile ({cause}); {advice}") from None
    return Profile(name, sm_version, multiprocessors, json.dumps(profile))


def load_target(target: str) -> Target:
    """Hands cuDNN the profile with this name or path."""
    profile, bindings = read_profile(target), require_compiler()
    try:
        properties = bindings.create_device_properties(profile.text)
    except RuntimeError as error:
        version = bindings.backend_version_string()
        if "SUBLIBRARY" in str(error):
            raise InstallationError(f"a part of cuDNN {version} does not load{likely_cause()}") from None
        raise ProfileError(f"cuDNN {version} rejects {target} ({error}); save the profile with that version") from None
    return Target(*profile, {"device_property": properties, "sm_version": profile.sm_version})
