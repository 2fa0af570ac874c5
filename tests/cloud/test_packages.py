"""The packages that a user's code needs: what `launch` checks and uploads, and what the container installs."""

import sys
import zipfile
from pathlib import Path

import pytest

from cloud.cloud_support import JOB, keys, lay_out, run_container, sent, uris
from support import command
from table_support import written

LAUNCH = ("launch", *JOB, "--train", "s3://bucket/data/", "--model", "p/net.py:build")
BUILD = "\ndef build(spec):\n    pass\n"
# The real entrypoint, with a job that only loads the model's file.
LOADING_THE_MODEL = """
from tapetrain import __main__, job
from tapetrain.base.user_code import UsersCode
job.run = lambda settings, channels, *_, **__: print(UsersCode(folder=channels.code).function(settings.model)())
__main__.main()
"""


def project(files):
    for name, text in files.items():
        written(text, f"p/{name}")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"net.py": "import keras_hub" + BUILD}, "net.py imports 'keras_hub', which tapetrain's image lacks"),
        ({"net.py": "import pandas as pd" + BUILD}, "imports 'pandas'"),  # It is on this machine, but not there.
        ({"net.py": "def build(spec):\n    from sklearn.svm import SVC"}, "imports 'sklearn'"),
        ({"net.py": "import a.b" + BUILD, "a/b.py": "from . import c", "a/c.py": "import cv2"}, "imports 'cv2'"),
        ({"net.py": "import cv2" + BUILD, "requirements.txt": "pandas  # and no cv2"}, "imports 'cv2'"),
        ({"net.py": BUILD, "requirements.txt": "-r base.txt", "base.txt": ""}, "base.txt, which is not uploaded"),
    ],
)
def test_an_import_that_the_job_would_fail_on_is_refused(files, message, capsys):
    project(files)
    assert command(*LAUNCH, "--dry-run") == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "files",
    [
        {"net.py": "import os.path, keras, scipy, h5py, PIL.Image, tapetrain, tensorflow" + BUILD},
        {"net.py": "try:\n    import cv2\nexcept ImportError:\n    pass\ndef plot():\n    import seaborn" + BUILD},
        {"net.py": "import a" + BUILD, "a/__init__.py": "", "a/tests.py": "import pytest"},
        {"net.py": "import sklearn, joblib" + BUILD, "requirements.txt": "\ufeffscikit-learn>=1 \\\n  --hash=sha256:0"},
        {"net.py": "import keras_hub" + BUILD, "requirements.txt": "--pre\nKeras-Hub==1; python_version > '3'"},
    ],
)
def test_what_the_job_will_have_or_never_imports_passes_in_silence(files, capsys):
    project(files)
    assert command(*LAUNCH, "--dry-run") == 0
    assert "Warning" not in capsys.readouterr().err


def test_requirements_are_uploaded_and_an_import_that_cannot_be_traced_is_named(bucket, calls, capsys):
    project({"net.py": "import cv2" + BUILD, "requirements.txt": "opencv-python-headless", "notes.txt": ""})
    bucket.put_object(Key="data/0.csv", Body="a,y\n1,2\n")
    assert command(*LAUNCH, "--no-wait") == 0
    assert "The job fails unless 'opencv-python-headless' brings it" in capsys.readouterr().err
    (request,) = sent(calls, "CreateTrainingJob")
    assert keys(bucket, uris(request)["code"].removeprefix("s3://bucket/")) == ["net.py", "requirements.txt"]


def container_with_a_wheel(monkeypatch, needs):
    """pip reaches no index, and installs into a folder of the test's."""
    lay_out({"model": "models/net.py:build"}, {"train": {}, "code": {}})
    folder = "ml/input/data/code/models"
    written("import own_layers\ndef build():\n    return own_layers.NAME", f"{folder}/net.py")
    written("./own_layers-1-py3-none-any.whl", f"{folder}/requirements.txt")
    with zipfile.ZipFile(f"{folder}/own_layers-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("own_layers.py", "NAME = 'from the wheel'")
        wheel.writestr(
            "own_layers-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: own-layers\nVersion: 1\n{needs}"
        )
        wheel.writestr("own_layers-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
        wheel.writestr("own_layers-1.dist-info/RECORD", "")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_TARGET", str(Path("site").absolute()))
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()), prepend=":")
    return run_container([sys.executable, "-c", LOADING_THE_MODEL])


@pytest.mark.processes
def test_the_container_installs_the_requirements_once_before_it_imports_the_model(monkeypatch):
    code, log = container_with_a_wheel(monkeypatch, "")
    assert (code, log.count("Successfully installed"), log.splitlines()[-1]) == (0, 1, "from the wheel"), log


@pytest.mark.processes
def test_a_package_that_would_replace_keras_fails_the_job_with_pips_reason(monkeypatch):
    code, log = container_with_a_wheel(monkeypatch, "Requires-Dist: keras<3")
    assert code == 2 and "keras~=3.16" in log, log
    assert Path("ml/output/failure").read_text().startswith("Cannot install") and not Path("site").exists()
