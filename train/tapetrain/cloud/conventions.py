"""SageMaker's conventions for hyperparameters and channels, which the launcher and the container both follow."""

from collections.abc import Iterable
from pathlib import Path

from tapetrain.base.errors import InputError

# Each host gets about the same number of a sharded channel's files, and all of a replicated channel's.
SHARDED, REPLICATED = "ShardedByS3Key", "FullyReplicated"
BACKBONE = "backbone"  # The channel that brings a backbone's weights.
OUTPUT_VARIABLE = "TAPETRAIN_OUTPUT"  # Tells a container where its results end up.


def is_setting(name: str) -> bool:
    """Whether a hyperparameter is one of our settings. SDKs and tuning jobs add hyperparameters of their own."""
    return not name.startswith(("sagemaker_", "_tuning_")) and name != "model_dir"


def requirement_files(folder: Path, code: Iterable[Path]) -> list[Path]:
    """The requirements.txt files to install: at the top of the code channel `folder`, and beside its Python files."""
    beside = [path.parent for path in code if path.suffix == ".py"]
    files = (place / "requirements.txt" for place in dict.fromkeys([folder, *beside]))
    return [file for file in files if file.is_file()] if beside else []


def refuse_sharded_npy_files(channel: str, files: Iterable[str]) -> None:
    for name in files:
        if name.lower().endswith(".npy"):
            raise InputError(
                f"The channel {channel!r} is sharded by file, which would part {name} from the arrays that belong "
                "with it. Save each shard as one .npz file, or give every host all the data."
            )
