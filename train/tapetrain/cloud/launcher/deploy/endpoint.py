"""An endpoint and its parts: a model and a configuration, which each deployment makes anew under one name."""

import re
import secrets
import time
import zlib
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from tapetrain.base import console
from tapetrain.base.errors import InputError, JobError
from tapetrain.cloud import aws
from tapetrain.cloud.launcher import limits
from tapetrain.cloud.launcher.jobs import follow
from tapetrain.storage import boto

# SageMaker refuses to change or delete an endpoint in these states.
_BUSY = ("Creating", "Updating", "SystemUpdating", "RollingBack", "Deleting")
_MOST_POLLS = 2000  # Nearly three hours.


class Endpoint:
    def __init__(self, name: str, sagemaker: Any) -> None:
        limits.check("DescribeEndpoint", {"EndpointName": name})
        self.name = name
        self.region = sagemaker.meta.region_name
        self._sagemaker = sagemaker
        self.how_to_delete = f"tapetrain deploy {name} --delete"
        # Marks the parts as this endpoint's. The checksum tells apart long names that start alike.
        self._prefix = f"{name[:35]}-tapetrain-{zlib.crc32(name.encode()):08x}-"

    def new_part_name(self) -> str:
        return self._prefix + secrets.token_hex(4)

    def describe(self) -> dict[str, Any] | None:
        """The endpoint's description, or None if there is no such endpoint."""
        description = None
        with aws.unless_missing():
            description = self._sagemaker.describe_endpoint(EndpointName=self.name)
        if description and not self._is_part(description["EndpointConfigName"]):
            raise InputError(
                f"The endpoint {self.name} has a configuration that `tapetrain deploy` did not make, so it is left "
                "as it is. Choose another --name."
            )
        return description

    def machines(self) -> tuple[str, int] | None:
        """The type and number of its instances. None if there is no endpoint that an update can change."""
        description = self.describe()
        if not description or description["EndpointStatus"] == "Failed":
            return None
        config = self._sagemaker.describe_endpoint_config(EndpointConfigName=description["EndpointConfigName"])
        (planned,) = config["ProductionVariants"]
        running = (description.get("ProductionVariants") or [{}])[0]
        return planned["InstanceType"], running.get("DesiredInstanceCount") or planned["InitialInstanceCount"]

    def model(self) -> dict[str, Any]:
        """The description of the model that it serves now. Empty if there is no such endpoint."""
        description = self.describe()
        return self._sagemaker.describe_model(ModelName=description["EndpointConfigName"]) if description else {}

    def wait(self) -> dict[str, Any] | None:
        """Wait until no change is under way, and return the endpoint's description."""
        shown = None
        for _ in range(_MOST_POLLS):
            description = follow.patiently(self.describe)
            if not description or description["EndpointStatus"] not in _BUSY:
                return description
            if description["EndpointStatus"] != shown:
                shown = description["EndpointStatus"]
                console.say(f"{self.name}: {shown}. This takes some minutes.")
            time.sleep(follow.POLL_SECONDS)
        raise JobError(f"The endpoint {self.name} is still {shown}.")

    def deploy(self, requests: dict[str, dict[str, Any]]) -> None:
        """Create or update the endpoint. A failure leaves what was there before: the earlier model, or nothing."""
        part = requests["CreateModel"]["ModelName"]
        is_new = "CreateEndpoint" in requests
        made = []
        under_way = False
        try:
            self._sagemaker.create_model(**requests["CreateModel"])
            made.append(part)
            self._sagemaker.create_endpoint_config(**requests["CreateEndpointConfig"])
            if is_new and self.describe():
                self._remove()  # An endpoint that has failed cannot be updated, only deleted.
            try:
                under_way = True
                self._switch(requests)
            except ClientError as error:
                under_way = boto.is_transient(error)  # Only a plain refusal is sure to have started nothing.
                raise
            time.sleep(follow.POLL_SECONDS)  # Asked at once, SageMaker might still describe the state before.
            after = self.wait()
            under_way = False
            self._check_serving(after, part, is_new)
        finally:
            if under_way:
                self._warn_of_bill()
            else:
                self._tidy(made)

    def deletions(self) -> dict[str, list[str]]:
        """What `delete` would delete, by operation."""
        self._check_exists()
        endpoints = [self.name] if self.describe() else []
        parts = self._parts()
        return {"DeleteEndpoint": endpoints, "DeleteEndpointConfig": parts, "DeleteModel": parts}

    def delete(self) -> None:
        """Delete the endpoint and all its parts. The job's model.tar.gz stays."""
        self._check_exists()
        if self.wait():
            self._remove()
        self._tidy([])

    def _switch(self, requests: dict[str, dict[str, Any]]) -> None:
        """Create or update the endpoint itself. SageMaker may at first not see a configuration that is brand new."""

        def switch() -> object:
            if "CreateEndpoint" in requests:
                return self._sagemaker.create_endpoint(**requests["CreateEndpoint"])
            return self._sagemaker.update_endpoint(**requests["UpdateEndpoint"])

        pauses = [polls * follow.POLL_SECONDS for polls in (0.5, 1, 2, 4)]
        boto.retried(switch, pauses, on=lambda error: boto.error_code(error) in aws.NOT_VALID)

    def _check_exists(self) -> None:
        """Refuse a name that matches nothing: the real endpoint may be billed under another name or region."""
        if not (self.describe() or self._parts()):
            raise InputError(f"There is no endpoint {self.name} in {self.region}. Check its --name, and the region.")

    def _check_serving(self, description: dict[str, Any] | None, part: str, is_new: bool) -> None:
        if not description:
            raise JobError(f"The endpoint {self.name} was deleted while it was being deployed.")
        status = description["EndpointStatus"]
        if status == "InService" and description["EndpointConfigName"] == part:
            return
        if is_new:
            outcome = self._undo()
        else:  # A failed update goes back to the earlier configuration.
            outcome = "It still serves the earlier model." if status == "InService" else f"Its status is {status}."
        reason = description.get("FailureReason") or "SageMaker gives no reason"
        raise JobError(
            f"The endpoint {self.name} could not serve the model: {reason.rstrip('.')}. {outcome} "
            f"`aws logs tail /aws/sagemaker/Endpoints/{self.name} --since 3h` shows the server's log."
        )

    def _warn_of_bill(self) -> None:
        console.warn(f"The deployment may go on, and is billed until `{self.how_to_delete}`.")

    def _undo(self) -> str:
        """Delete a failed endpoint, and return a sentence on how that went. An error here must not hide the failure."""
        try:
            self._remove()
        except (BotoCoreError, ClientError) as error:
            return f"Nor could it be deleted ({error}). Run `{self.how_to_delete}`."
        return "It has been deleted again."

    def _remove(self) -> None:
        self._sagemaker.delete_endpoint(EndpointName=self.name)
        self.wait()

    def _tidy(self, made: list[str]) -> None:
        """Delete the parts that are not in use. A listing may lack what was `made` a moment ago."""
        try:
            unused = {*self._parts(), *made}
            description = self.describe()
            if description and description["EndpointStatus"] not in ("InService", "Failed"):
                self._warn_of_bill()
                return  # It may need both the earlier parts and the new ones.
            for part in sorted(unused - {description["EndpointConfigName"] if description else None}):
                with aws.unless_missing():
                    self._sagemaker.delete_endpoint_config(EndpointConfigName=part)
                with aws.unless_missing():
                    self._sagemaker.delete_model(ModelName=part)
        except (BotoCoreError, ClientError, InputError) as error:
            console.warn(f"Unused models and configurations named {self._prefix}* may be left, at no cost. {error}")

    def _parts(self) -> list[str]:
        """The names of the parts: the one in use, and any that an interrupted deployment left."""
        configs = self._sagemaker.get_paginator("list_endpoint_configs").paginate(NameContains=self._prefix)
        models = self._sagemaker.get_paginator("list_models").paginate(NameContains=self._prefix)
        names = {*configs.search("EndpointConfigs[].EndpointConfigName"), *models.search("Models[].ModelName")}
        return sorted(name for name in names if self._is_part(name))

    def _is_part(self, name: str) -> bool:
        return bool(re.fullmatch(f"{self._prefix}[0-9a-f]{{8}}", name))
