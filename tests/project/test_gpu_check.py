"""`make gpu-check`, as far as a machine with no GPU can try it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gpu_check
from support import ROOT
from tapetrain.base.runtime import tf


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_with_no_gpu_make_says_so_and_installs_nothing(monkeypatch, tmp_path):
    Path("nvidia-smi").write_text("#!/bin/sh\necho 'No devices found.'\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    made = subprocess.run(["make", "-f", ROOT / "Makefile", "gpu-check"], capture_output=True, text=True)
    assert made.returncode and "No GPU" in made.stderr
    assert os.listdir() == ["nvidia-smi"]


def test_a_gpu_that_tensorflow_does_not_find_fails_the_check(monkeypatch):
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda _: [])
    monkeypatch.setattr(sys, "argv", ["gpu_check.py"])
    with pytest.raises(SystemExit, match="TensorFlow finds no GPU"):
        gpu_check.main()


@pytest.mark.processes
def test_the_job_and_fit_are_timed_in_turn(monkeypatch, tmp_path):
    Path("nvidia-smi").write_text("#!/bin/sh\necho 40\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    monkeypatch.setitem(gpu_check.CASES, "mlp", gpu_check.CASES["mlp"]._replace(examples=5000))
    figures = gpu_check.measured([("mlp", command) for command in gpu_check.contenders("mlp", tmp_path, None)])["mlp"]
    assert figures.keys() == {"job", "fit", "tuned", "busy", "waiting", "first_step", "first_step_of_fit"}
    assert figures["busy"] == 0.4 and 0.1 < figures["job"] / figures["fit"] < 50
