"""The manual and the examples are run, so that they stay true."""

import re
import runpy

import numpy as np
import pytest

from manual import PAGES, blocks, run
from support import ROOT, assert_all_close, command, metrics_of, save, table
from table_support import customers
from tapetrain.checkpoints import identity
from tapetrain.settings import TABLE


@pytest.mark.processes
@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "tables.md",
        "data.md",
        "windows.md",
        "augmentation.md",
        "models.md",
        "from-fit.md",
        "resuming.md",
        "predicting.md",
    ],
)
def test_a_pages_commands_and_code_run(page):
    for name, seed in (("train", 0), ("val", 1)):
        x = table(60, 8, seed=seed)["X"]
        save(f"data/{name}.npz", X=x, y=np.where(x[:, 0] > 0.7, "fraud", "ok"))
    frame = customers(60).drop(columns=["meter", "vip", "note"])
    frame.to_csv("churn.csv", index=False)
    frame.drop(columns="churn")[:5].to_csv("new.csv", index=False)
    scope = {"np": np}
    if page == "predicting.md":
        assert command("demo", "--size", "1MB", "--epochs", 1) == 0
        assert metrics_of("runs/demo")["steps"] == 3
        exec("import tensorflow as tf", scope)
    assert run(blocks(page), scope)


def test_the_loop_on_the_step_page_equals_a_whole_batch():
    import keras

    import reference

    def build():
        return keras.Sequential([keras.Input((5,)), keras.layers.Dense(3, "softmax", kernel_regularizer="l2")])

    scope, (x, y) = {}, table(4, classes=3).values()
    exec(blocks("step.md")[0][1], scope)
    shown, whole = reference.built(build), reference.built(build)
    scope["step"](shown, keras.optimizers.SGD(1.0), reference.cross_entropy, [(x[:3], y[:3]), (x[3:], y[3:])], 4)
    reference.train(whole, keras.optimizers.SGD(1.0), [0], lambda _: reference.cross_entropy(y, whole(x)))
    assert_all_close(shown.get_weights(), whole.get_weights())


def test_the_settings_page_is_current():
    assert PAGES["settings.md"].read_text() == runpy.run_path(ROOT / "docs/settings.py")["page"]()


def test_the_resuming_page_lists_the_settings_that_may_change():
    def listed_after(words):
        return set(re.findall(r"`(\w+)`", PAGES["resuming.md"].read_text().split(words)[1].partition("\n")[0]))

    # A resume compares these by what they lead to, such as the data's content, the batch's size or the model's layers.
    by_their_effect = {"model", "input_keys", "label_keys", "weight_key", "ignore_keys", "task", "positive_label"}
    by_their_effect |= {"batch_size", "micro_batch_size", "accumulation_steps", "optimizer", "learning_rate"}
    by_their_effect |= {"decay_steps", "keep", "monitor", "augment"}
    assert listed_after("may change on a resume:") == identity._NOT_COMPARED - by_their_effect - {"resume"}
    on_continue = {name.removesuffix(" of the optimizer") for name in identity._MAY_CHANGE_ON_CONTINUE}
    assert listed_after("also lets these change:") == on_continue & TABLE.keys()


def test_every_message_on_the_errors_page_is_in_the_source():
    source = "".join(path.read_text() for path in ROOT.glob("train/**/*.py"))
    source = re.sub(r'"\s*\n\s*f?"', "", source)  # A message may run over several lines.
    firsts = re.findall(r"^\| (`.*?) \|", PAGES["errors.md"].read_text(), re.MULTILINE)
    assert len(firsts) > 20
    assert [text for cell in firsts for text in re.findall("`(.*?)`", cell) if text not in source] == []


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", PAGES[page].read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings]


EXAMPLES = {
    "several_heads": lambda it: (
        min(it["result"]["final"][f"val_{head}_accuracy"] for head in ("row", "column", "size")) > 0.9
    ),
    "mixed_sizes": lambda it: (it["result"]["steps"], it["result"]["final"]["accuracy"]) == (10, 1),
    "exact_batch_norm": lambda it: it["gaps"]["auto"] < 1e-4 < 1e-2 < it["gaps"]["micro"],
    "repeated_updates": lambda it: it["result"]["steps"] == 800 and it["result"]["final"]["loss"] < 1e-4,
    "gan": lambda it: np.abs(it["points"].mean(axis=0) - [2, -1]).max() < 0.4,
    "contrastive": lambda it: abs(it["split"]["loss"] - it["whole"]["loss"]) < 1e-3 and it["split"]["matched"] > 0.9,
    "hdf5": lambda it: it["result"]["final"]["val_accuracy"] > 0.95,
    "image_folder": lambda it: it["result"]["final"]["val_accuracy"] > 0.95,
    "tagging": lambda it: it["result"]["final"]["test_accuracy"] == 1,
}


@pytest.mark.processes
@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("examples/*.py")))
def test_an_example_does_what_it_says(name):
    assert EXAMPLES[name](runpy.run_path(ROOT / f"examples/{name}.py", run_name="__main__"))
