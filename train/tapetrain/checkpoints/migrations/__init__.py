"""Turn a checkpoint of an older format into today's. No other code knows of older formats."""

from tapetrain.base.snapshot import Snapshot
from tapetrain.checkpoints.migrations import version_1, version_2, version_3
from tapetrain.checkpoints.migrations.version_2 import architecture_of, findings_of
from tapetrain.checkpoints.migrations.version_3 import trained_in

__all__ = ["FORMAT_VERSION", "architecture_of", "findings_of", "trained_in", "upgraded"]

_UPGRADES = (version_1.upgraded, version_2.upgraded, version_3.upgraded)  # Each gives the next version.
FORMAT_VERSION = len(_UPGRADES) + 1


def upgraded(snapshot: Snapshot, version: int) -> Snapshot:
    for upgrade in _UPGRADES[version - 1 :]:
        snapshot = upgrade(snapshot)
    return snapshot
