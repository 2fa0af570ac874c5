"""Train every week, in Airflow 3. Its workers need `tapetrain` on their path and launcher-policy.json."""

import json
import subprocess
from datetime import datetime

from airflow.sdk import Variable, dag, task


@dag(schedule="@weekly", start_date=datetime(2025, 1, 1), catchup=False)
def tapetrain_weekly() -> None:
    @task
    def train() -> dict:
        """Fails when the job does. The next task gets the model's URI and its final metrics."""
        bucket = Variable.get("tapetrain_bucket")
        command = [
            *("tapetrain", "launch", "--json", "--spot"),
            *("--image", Variable.get("tapetrain_image"), "--role", Variable.get("tapetrain_role")),
            *("--train", f"s3://{bucket}/data/", "--output", f"s3://{bucket}/runs"),
            *("--validation-split", "0.1", "--epochs", "20"),
        ]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    @task
    def announce(result: dict) -> None:
        print(result["model"], result["final"])

    announce(train())


tapetrain_weekly()
