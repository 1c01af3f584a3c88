"""Gives the device profiles that graphjson ships. docs/reference/gpus-and-versions.md cites their sources."""

import json
import re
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
    #: The shared memory that one block may take beyond the usual limit.
    oversized_kib: int = 0


class _Card(NamedTuple):
    name: str
    sm_version: int
    multiprocessors: int
    memory_gib: int


_ARCHITECTURES = {
    70: _Architecture("v100", 96, 2048, 32),
    75: _Architecture("t4", 64, 1024, 16),
    80: _Architecture("a100", 164, 2048, 32),
    86: _Architecture("a10", 100, 1536, 16),
    89: _Architecture("l40s", 100, 1536, 24),
    90: _Architecture("h100", 228, 2048, 32),
    100: _Architecture("b200", 228, 2048, 32),
    103: _Architecture("b300", 228, 2048, 32),
    107: _Architecture("vr200", 228, 1024, 16, oversized_kib=327),
    110: _Architecture("thor", 228, 1536, 24),
    120: _Architecture("rtx5090", 100, 1536, 24),
    121: _Architecture("gb10", 100, 1536, 24),
}
_WRITTEN = {
    "v100": _Card("Tesla V100-SXM2-32GB", 70, 80, 32),
    "t4": _Card("Tesla T4", 75, 40, 16),
    "a100": _Card("NVIDIA A100-SXM4-80GB", 80, 108, 80),
    "a10": _Card("NVIDIA A10", 86, 72, 24),
    "l4": _Card("NVIDIA L4", 89, 58, 24),
    "l40s": _Card("NVIDIA L40S", 89, 142, 48),
    "rtx4090": _Card("NVIDIA GeForce RTX 4090", 89, 128, 24),
    "h20": _Card("NVIDIA H20", 90, 78, 96),
    "b200": _Card("NVIDIA B200", 100, 148, 180),
    "gb200": _Card("NVIDIA GB200", 100, 152, 184),
    "b300": _Card("NVIDIA B300 SXM6 AC", 103, 148, 268),
    "gb300": _Card("NVIDIA GB300", 103, 152, 276),
    "vr200": _Card("NVIDIA VR NVL72", 107, 212, 278),
    "thor": _Card("NVIDIA Thor", 110, 20, 128),
    "rtx5090": _Card("NVIDIA GeForce RTX 5090", 120, 170, 32),
    "rtxpro6000": _Card("NVIDIA RTX PRO 6000 Blackwell", 120, 188, 96),
    "gb10": _Card("NVIDIA GB10", 121, 48, 128),
}

CARDS = sorted([*_RECORDED, *_WRITTEN], key=lambda card: _WRITTEN[card].sm_version if card in _WRITTEN else 90)
ARCHITECTURES = {f"sm{sm_version}": architecture.card for sm_version, architecture in _ARCHITECTURES.items()}


def shipped_profile(name: str) -> bytes | None:
    """Returns the profile of a card or an architecture, or None if there is none of that name."""
    name = re.sub(r"[ _-]", "", name.lower())
    name = ARCHITECTURES.get(name, name)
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
        "oversizedSharedMemoryPerBlock": architecture.oversized_kib * 1024,
        "maxThreadsPerSM": architecture.threads,
        "maxCtasPerSM": architecture.blocks,
    }
    return json.dumps(profile).encode()
