"""What a managed job needs beside its settings: one field for each flag of `launch` and `pipeline`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    image: str
    role: str
    train: str
    validation: str | None
    test: str | None
    code: str | None
    output: str
    name: str
    instance_type: str
    instance_count: int
    volume_gb: int | None
    input_mode: str
    spot: bool
    max_hours: float
    max_wait_hours: float | None
    tags: tuple[str, ...]
    subnets: tuple[str, ...]
    security_groups: tuple[str, ...]
    kms_key: str | None
    network_isolation: bool

    @property
    def data(self) -> dict[str, str]:
        places = {"train": self.train, "validation": self.validation, "test": self.test}
        return {split: place for split, place in places.items() if place is not None}

    def folder(self, *names: str) -> str:
        """A prefix under the output. It ends in a slash, or S3 would take run-10 for a part of run-1."""
        return "/".join([self.output.rstrip("/"), *names, ""])
