"""Gives the device profiles that graphjson ships. docs/reference/gpus-and-versions.md cites their sources."""

import json
from pathlib import Path
from typing import NamedTuple

_RECORDED = {path.stem: path for path in sorted(Path(__file__).with_name("devices").glob("*.json"))}


class _Architecture(NamedTuple):
    #: The card that `smNN` stands for.
    card: str
    #: For one multiprocessor.
    shared_kib: int
    threads: int
    blocks: int


class _Card(NamedTuple):
    name: str
    sm_version: int
    multiprocessors: int
    memory_gib: int


_ARCHITECTURES = {
    75: _Architecture("t4", 64, 1024, 16),
    80: _Architecture("a100", 164, 2048, 32),
    86: _Architecture("a10", 100, 1536, 16),
    89: _Architecture("l40s", 100, 1536, 24),
    90: _Architecture("h100", 228, 2048, 32),
    100: _Architecture("b200", 228, 2048, 32),
    103: _Architecture("b300", 228, 2048, 32),
    120: _Architecture("rtx5090", 100, 1536, 24),
}
_WRITTEN = {
    "t4": _Card("Tesla T4", 75, 40, 16),
    "a100": _Card("NVIDIA A100-SXM4-80GB", 80, 108, 80),
    "a10": _Card("NVIDIA A10", 86, 72, 24),
    "l4": _Card("NVIDIA L4", 89, 58, 24),
    "l40s": _Card("NVIDIA L40S", 89, 142, 48),
    "rtx4090": _Card("NVIDIA GeForce RTX 4090", 89, 128, 24),
    "b200": _Card("NVIDIA B200", 100, 148, 180),
    "b300": _Card("NVIDIA B300 SXM6 AC", 103, 148, 268),
    "rtx5090": _Card("NVIDIA GeForce RTX 5090", 120, 170, 32),
}

CARDS = sorted([*_RECORDED, *_WRITTEN], key=lambda card: _WRITTEN[card].sm_version if card in _WRITTEN else 90)
ARCHITECTURES = {f"sm{sm_version}": architecture.card for sm_version, architecture in _ARCHITECTURES.items()}


def shipped_profile(name: str) -> bytes | None:
    """Returns the profile of a card or an architecture, or None if there is none of that name."""
    name = ARCHITECTURES.get(name.lower().replace("sm_", "sm"), name.lower())
    if name not in _WRITTEN:
        return _RECORDED[name].read_bytes() if name in _RECORDED else None
    card = _WRITTEN[name]
    architecture, reserved = _ARCHITECTURES[card.sm_version], 1024 if card.sm_version >= 80 else 0
    # The clocks, the bus and the L2 cache stay the H100's.
    profile = json.loads(_RECORDED["h100"].read_bytes()) | {
        "deviceName": card.name,
        "deviceVer": card.sm_version * 10,
        "multiProcessorCount": card.multiprocessors,
        "totalGlobalMem": card.memory_gib * 2**30,
        "reservedSharedMemoryPerBlock": reserved,
        "maxSharedMemoryPerBlockOptin": architecture.shared_kib * 1024 - reserved,
        "maxThreadsPerSM": architecture.threads,
        "maxCtasPerSM": architecture.blocks,
    }
    return json.dumps(profile).encode()
