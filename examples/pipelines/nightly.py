"""Retrain, score the new model and the current one on the same data, and promote the new one only if it is better.

    python nightly.py models --train data/ --holdout latest.npz --by roc_auc --gate 'val_recall>=0.5'

Examples that either model was trained on are not scored. Other flags go to `tapetrain train`. Serve models/current.
The exit code is 0 after a promotion, and 3 if the current model stays, as it does when chance explains the difference.
"""

import argparse
import json
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path


def tapetrain(*words: object, stdout: int | None = None) -> str:
    """Run a command. If it fails or misses a gate, exit with its code."""
    done = subprocess.run([sys.executable, "-m", "tapetrain", *map(str, words)], stdout=stdout, text=True)
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("models", type=Path)
    parser.add_argument("--holdout", required=True)
    parser.add_argument("--by", help="a metric of `tapetrain evaluate`; by default the one that the runs monitored")
    options, training_flags = parser.parse_known_args()
    current, new = options.models / "current", options.models / f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}"

    tapetrain("train", "--output", new, *training_flags)
    if current.exists():
        flags = ["--on", options.holdout, "--json", *(["--by", options.by] if options.by else [])]
        ranking = json.loads(tapetrain("compare", current, new, *flags, stdout=subprocess.PIPE))
        best, other = ranking["runs"]
        print(f"{best['run']} leads in {ranking['by']} by {other['behind']}; the margin of noise is {other['margin']}.")
        if best["run"] != str(new) or not other["clearly_worse"]:
            sys.exit(3)

    link = new.with_suffix(".link")
    link.symlink_to(new.name)
    link.replace(current)  # In one step, so that a server never finds the link missing.
    print(f"Promoted {new}.")


if __name__ == "__main__":
    main()
