import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from support import prepared, ranges_read, save
from tapetrain.data import order as ordering
from tapetrain.data.order import BLOCK_BYTES, Order
from tapetrain.data.row_set import RowSet
from tapetrain.data.streaming.batch_format import BatchFormat
from tapetrain.data.streaming.batching import Batching
from tapetrain.data.streaming.loader import Loader


def epoch_of(order, epoch=0):
    return order.examples(epoch, np.arange(order.count))


@given(st.integers(1, 3000), st.sampled_from(["rows", "blocks"]), st.integers(0, 9), st.integers(1, 20))
def test_an_epoch_holds_each_example_once_and_any_slice_can_be_computed_alone(count, shuffle, epoch, block):
    order = Order(count, shuffle, 3, BLOCK_BYTES // block)
    whole = epoch_of(order, epoch)
    assert sorted(whole) == list(range(count))
    np.testing.assert_array_equal(
        order.examples(epoch, np.arange(count // 3, count // 2)), whole[count // 3 : count // 2]
    )


def test_the_order_is_fixed_for_good():
    """Checkpoints hold only a position, so a release that changed these values would break every resume."""
    assert epoch_of(Order(10, "rows", 0), 1).tolist() == [9, 7, 6, 2, 1, 3, 0, 4, 8, 5]
    assert Order(10**6, "blocks", 0, 6400).examples(1, np.arange(4)).tolist() == [688736, 507807, 525089, 845168]


def test_the_seed_and_the_epoch_each_change_the_order():
    orders = {tuple(epoch_of(Order(50, "rows", seed), epoch)) for seed in range(3) for epoch in range(3)}
    assert len(orders) == 9


def test_every_example_is_equally_likely_at_every_position():
    counts = np.zeros((7, 7))
    for epoch in range(3500):
        counts[np.arange(7), epoch_of(Order(7, "rows"), epoch)] += 1
    assert chisquare(counts.ravel(), ddof=12).pvalue > 0.001


def test_a_position_in_two_billion_examples_needs_no_table():
    rows = Order(2 * 10**9, "rows").examples(0, np.arange(10**9, 10**9 + 10_000))
    assert len(set(rows)) == 10_000
    assert chisquare(np.bincount(rows // 10**8)).pvalue > 0.001


@pytest.mark.parametrize(("shuffle", "least"), [("rows", 9.9), ("blocks", 9.8)])
def test_batches_from_a_file_sorted_by_class_hold_nearly_all_classes(shuffle, least):
    order = Order(640_000, shuffle, 0, 6400)
    batches = (epoch_of(order) // 64_000).reshape(-1, 64)
    assert np.mean([len(set(batch)) for batch in batches]) > least


@given(st.integers(1, 500), st.floats(0, 1))
def test_a_row_set_agrees_with_a_list_of_its_rows(total, share):
    flags, rows = np.random.default_rng(total).random(total) < share, np.arange(total)
    chosen = RowSet(np.packbits(flags, bitorder="little"))
    np.testing.assert_array_equal(chosen.rows(np.arange(len(chosen))), np.flatnonzero(flags))
    np.testing.assert_array_equal(chosen.has(rows), flags)
    np.testing.assert_array_equal(chosen.count_before(np.arange(total + 1)), np.append(0, np.cumsum(flags)))


def test_block_reads_give_the_rows_of_the_order_in_few_ranges(from_disk, monkeypatch):
    monkeypatch.setattr(ordering, "BLOCK_BYTES", 200)
    monkeypatch.setattr(ordering, "BUFFER_BLOCKS", 4)
    data = prepared(save("train.npz", X=np.arange(1003.0)), label_keys=[], shuffle="blocks")
    reads = ranges_read(monkeypatch)
    reader = Loader(data.train, BatchFormat(data.inputs, {}), data.order, Batching(1003, 8, 8)).reader()
    rows = [reader.read(2, positions).inputs["X"] for positions in np.array_split(np.arange(1003), 13)]
    np.testing.assert_array_equal(np.concatenate(rows), epoch_of(data.order, 2))
    assert 0 < len(reads) <= 1003 // 50 + 2 + 5  # The next epoch's first buffer may have been read too.
