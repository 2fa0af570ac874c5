import numpy as np
import pytest
from sklearn.utils.class_weight import compute_class_weight

from support import objects, prepared, save
from tapetrain import InputError
from tapetrain.base.heads import Hint
from tapetrain.data.streaming.batch_format import BatchFormat
from tapetrain.data.tasks import infer_head
from tapetrain.settings import parse_settings

N = 60
CYCLE = np.arange(N) % 3
RARE = (np.arange(N) % 6 == 0).astype(int)


def head_of(y, hint=None, validation_y=None, x_shape=(4,), **settings):
    save("train.npz", X=np.zeros((len(y), *x_shape)), y=y)
    validation = None if validation_y is None else save("v.npz", X=np.ones((len(validation_y), 4)), y=validation_y)
    data = prepared(validation=validation, **settings)
    head, warnings = infer_head("y", data.splits, data.statistics, parse_settings(settings), hint)
    return head, BatchFormat(data.inputs, {"y": head}).read(data.train, np.arange(len(y))).targets["y"], warnings


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (CYCLE, (0, 1, 2)),
        (CYCLE + 1, (1, 2, 3)),
        (CYCLE * 10 - 5, (-5, 5, 15)),
        (CYCLE.astype(float)[:, None], (0, 1, 2)),
        (np.array(["ant", "bée", "cat"])[CYCLE], ("ant", "bée", "cat")),
        (np.array([b"a", b"b", b"c"])[CYCLE], ("a", "b", "c")),
        (objects(np.array(["a", "b", "c"])[CYCLE].tolist()), ("a", "b", "c")),
        (np.eye(3)[CYCLE], (0, 1, 2)),
        (np.eye(3, dtype=bool)[CYCLE], (0, 1, 2)),
    ],
)
def test_every_way_to_save_three_classes_gives_the_same_targets(y, classes):
    head, targets, _ = head_of(y)
    assert (head.task, head.units, head.classes, head.counts) == ("multiclass", 3, classes, (20, 20, 20))
    np.testing.assert_array_equal(targets, CYCLE)


@pytest.mark.parametrize(
    "y", [RARE, RARE * 2 - 1, RARE.astype(bool), RARE[:, None] * 1.0, np.array(["no", "yes"])[RARE]]
)
def test_every_way_to_save_two_classes_gives_the_same_targets(y):
    head, targets, warnings = head_of(y)
    assert (head.task, head.units, warnings) == ("binary", 1, [])
    np.testing.assert_array_equal(targets, RARE[:, None])


@pytest.mark.parametrize(
    ("y", "x_shape", "expected"),
    [
        (np.arange(N) / 7, (4,), ("regression", 1, ())),
        (np.ones((N, 2)) * np.arange(N)[:, None] / 7, (4,), ("regression", 2, ())),
        (np.stack([RARE, CYCLE > 0, CYCLE > 1], 1), (4,), ("multilabel", 3, ())),
        (np.arange(N) + 1, (4,), ("multiclass", N, ())),
        (np.tile(CYCLE[:, None], 5), (5, 2), ("multiclass", 3, (5,))),
        (np.tile(CYCLE[:, None], 5) / 7, (5, 2), ("regression", 1, (5,))),
        (np.eye(3)[np.tile(CYCLE[:, None], 5)], (5, 2), ("multiclass", 3, (5,))),
    ],
)
def test_the_task_follows_the_labels(y, x_shape, expected):
    head, _, _ = head_of(y, x_shape=x_shape)
    assert (head.task, head.units, head.positions) == expected


@pytest.mark.parametrize("y", [np.arange(N) * 3, np.arange(N) * 1.0])
def test_whole_numbers_that_never_repeat_are_quantities(y):
    assert head_of(y)[0].task == "regression"


@pytest.mark.parametrize("y", [np.arange(600) % 30 * 3, np.arange(600) % 30 * 1.0, np.tile(CYCLE[:, None], 2)])
def test_a_toss_up_asks_for_the_task(y):
    with pytest.raises(InputError, match="Set task to"):
        head_of(y)
    assert head_of(y, task="regression")[0].task == "regression"


@pytest.mark.parametrize(
    ("y", "hint", "task"),
    [
        (CYCLE, Hint((1,)), "regression"),
        (CYCLE, Hint((3,)), "multiclass"),
        (RARE, Hint((1,)), "binary"),
        (RARE, Hint((2,), "softmax"), "multiclass"),
        (RARE, Hint((1,), None, "regression"), "regression"),
        (np.arange(N) * 3, Hint((1,)), "regression"),
        (np.eye(3)[CYCLE], Hint((3,), "sigmoid"), "multilabel"),
    ],
)
def test_a_users_model_settles_the_task(y, hint, task):
    assert head_of(y, hint)[0].task == task


def test_a_near_even_split_has_no_majority_to_warn_of():
    assert not head_of(np.where(np.arange(N) < 33, "b", "a"))[2]


def test_the_positive_label_can_be_chosen_and_a_majority_gets_a_warning():
    y = np.array(["fraud", "ok"])[1 - RARE]
    assert "positive_label=fraud" in head_of(y)[2][0]
    head, targets, warnings = head_of(y, positive_label="fraud")
    assert (head.classes, warnings) == (("ok", "fraud"), [])
    np.testing.assert_array_equal(targets[:, 0], RARE)


def test_class_weights_speak_in_the_users_values():
    head, _, _ = head_of(CYCLE * 10 - 5)
    assert head.class_weights({"-5": 2.0, "15.0": 3.0}).tolist() == [2, 1, 3]
    assert head_of(RARE.astype(bool))[0].class_weights({"true": 5.0}).tolist() == [1, 5]
    with pytest.raises(InputError, match="names the label '0', but 'y' has -5, 5, 15"):
        head.class_weights({"0": 2.0})


def test_balanced_weights_equal_scikit_learns():
    y = RARE + (CYCLE == 0)
    expected = compute_class_weight("balanced", classes=np.unique(y), y=y)
    np.testing.assert_allclose(head_of(y)[0].class_weights("balanced"), expected, rtol=1e-6)


def test_a_class_that_only_validation_has_is_named():
    head, _, warnings = head_of(CYCLE, validation_y=[0, 7])
    assert head.classes == (0, 1, 2, 7)
    assert "The class 7 of 'y' appears only in the validation data" in warnings[0]
    with pytest.raises(InputError, match="The class -1 of 'y' appears only in the validation data"):
        head_of(RARE, validation_y=[-1, 1])
