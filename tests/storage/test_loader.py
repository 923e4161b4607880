import threading
from dataclasses import dataclass, field

import numpy as np
import pytest

import parallel_ad as pad

X, Y = np.arange(20.0).reshape(10, 2), np.arange(10)


class Samples:
    def __init__(self, item, length=10):
        self.item, self.length = item, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.item(index)


@pytest.mark.parametrize(
    ("dataset", "first"),
    [
        (X, X[:4]),
        ((X, Y.tolist()), (X[:4], Y[:4])),
        ({"x": X, "y": Y}, {"x": X[:4], "y": Y[:4]}),
        (list(zip(X, Y, strict=True)), (X[:4], Y[:4])),
        (Samples(lambda k: {"x": X[k].tolist(), "t": str(k)}), {"x": X[:4], "t": list("0123")}),
    ],
)
def test_batches_keep_the_form_of_the_data(dataset, first):
    loader = pad.DataLoader(dataset, 4)
    np.testing.assert_equal(next(iter(loader)), first)
    assert len(loader) == len(list(loader)) == 3
    assert len(list(pad.DataLoader(dataset, 4, drop_last=True))) == 2


def test_epochs_differ_and_repeat_for_any_number_of_workers():
    def run(workers):
        pad.seed(3)
        data = Samples(lambda k: (k, pad.nn.dropout(np.ones(16))))
        noisy = lambda batch, rng: (*batch, rng.random())  # noqa: E731
        loader = pad.DataLoader(data, 3, True, transform=noisy, num_workers=workers)
        return list(loader), list(loader)

    first, second = run(0)
    orders = [np.concatenate([batch[0] for batch in epoch]).tolist() for epoch in (first, second)]
    assert orders[0] != orders[1]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(10))
    assert len({batch[2] for batch in first + second}) == 8
    for workers in (1, 4):
        np.testing.assert_equal(run(workers), (first, second))


def test_a_generator_of_its_own_decides_the_order():
    def order(seed):
        return next(iter(pad.DataLoader(Y, 10, True, generator=np.random.default_rng(seed))))

    assert order(0).tolist() == order(0).tolist() != order(1).tolist()


def test_it_works_ahead_but_not_far_and_stops_when_left():
    made, ahead = [], threading.Event()

    def item(k):
        made.append((k, threading.current_thread()))
        if k == 2:
            ahead.set()
        return k

    batches = iter(pad.DataLoader(Samples(item, 1000), prefetch_factor=2))
    next(batches)
    assert ahead.wait(30)
    batches.close()
    made[0][1].join(30)
    assert not made[0][1].is_alive()
    assert [k for k, _ in made] == [0, 1, 2]


@pytest.mark.parametrize("workers", [0, 3])
def test_an_exception_reaches_the_caller_in_its_batchs_turn(workers):
    batches = iter(pad.DataLoader(Samples(lambda k: 1 // (k - 5)), 2, num_workers=workers))
    next(batches), next(batches)
    with pytest.raises(ZeroDivisionError, match="sample 5"):
        next(batches)


def test_collate_fn_gets_the_samples():
    assert list(pad.DataLoader((Y[:3], Y[:3]), 2, collate_fn=list)) == [[(0, 0), (1, 1)], [(2, 2)]]


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ((X, Y[:9]), r"shapes are \[\(10, 2\), \(9,\)\]"),
        (iter(X), "a length and an item"),
        ([[1], [1, 2]], "collate_fn that pads"),
        ([{"a": 1}, {"a": 1, "b": 2}], "must have the keys"),
    ],
)
def test_bad_data_is_named(dataset, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(pad.DataLoader(dataset, 2))


@pytest.mark.parametrize(
    ("sample", "batch"),
    [
        (lambda k: [X[k], k], [X[:4], Y[:4]]),
        (lambda k: [X[k].tolist(), k], [X[:4], Y[:4]]),
        (lambda k: [str(k), k], [list("0123"), Y[:4]]),
        (lambda k: [X[k], X[k] > 2], [X[:4], X[:4] > 2]),
        (lambda k: {"pair": [{"x": X[k]}, k]}, {"pair": [{"x": X[:4]}, Y[:4]]}),
        (lambda k: [X[k], X[k]], np.stack([X[:4], X[:4]], 1)),
        (lambda k: [[k, 0.5], [k, k]], np.array([[[k, 0.5], [k, k]] for k in range(4)])),
    ],
)
def test_a_list_of_unlike_items_is_a_record(sample, batch):
    first = next(iter(pad.DataLoader(Samples(sample), 4)))
    assert type(first) is type(batch)
    np.testing.assert_equal(first, batch)


def noisy_loader(seed, workers=0, own=False, batch_size=3):
    pad.seed(seed)
    return pad.DataLoader(
        Y,
        batch_size,
        True,
        transform=lambda batch, rng: (batch + rng.random()).tolist(),
        num_workers=workers,
        generator=np.random.default_rng(seed) if own else None,
    )


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("stop", [1, 3, 4, 6])
def test_a_run_resumes_at_any_batch(tmp_path, stop, workers, own):
    def run(loader, first_epoch, save_at=None):
        seen = []
        for epoch in range(first_epoch, 3):
            for batch in loader:
                seen.append((batch, pad.nn.dropout(np.ones(8)).tolist()))
                if len(seen) == save_at:
                    pad.save_checkpoint(tmp_path / "run", {}, loader=loader, metadata=epoch)
        return seen

    unbroken = run(noisy_loader(0, workers, own), 0, stop)
    loader = noisy_loader(1, 2, own)
    epoch = pad.load_checkpoint(tmp_path / "run", {}, loader=loader)
    assert run(loader, epoch) == unbroken[stop:]


def rest_of(loader):
    (other := noisy_loader(9)).load_state_dict(loader.state_dict())
    return list(other)


def test_the_position_before_during_and_after_a_loop():
    epoch, loader = list(noisy_loader(0)), noisy_loader(0, workers=2)
    batches = iter(loader)
    assert rest_of(loader) == epoch
    next(batches)
    list(loader), next(iter(loader))  # An evaluation, and a look, within the epoch.
    with pytest.raises(RuntimeError, match="two positions"):
        loader.state_dict()
    next(batches)
    assert rest_of(loader) == epoch[2:]
    batches.close()
    assert rest_of(loader) == epoch[2:]
    assert len(list(loader)) == len(rest_of(loader)) == 4
    list(zip(range(4), loader, strict=False))  # Takes the last batch, and never asks for more.
    assert len(rest_of(loader)) == 4


def test_a_position_needs_the_same_batches():
    loader, other = noisy_loader(0), noisy_loader(0, batch_size=5)
    other.load_state_dict(loader.state_dict())  # Between epochs, any will do.
    next(iter(loader))
    with pytest.raises(ValueError, match="batch_size=3, and this one has batch_size=5"):
        other.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="own generator"):
        noisy_loader(0, own=True).load_state_dict(loader.state_dict())
    assert len(list(other)) == 2


def test_another_threads_position_is_not_guessed():
    batches = iter(loader := noisy_loader(0))
    thread = threading.Thread(target=next, args=(batches,))
    thread.start()
    thread.join()
    with pytest.raises(RuntimeError, match="Save from that thread"):
        loader.state_dict()


@dataclass(frozen=True, slots=True)
class Record:
    x: object
    y: object
    name: object
    missing: object = None
    grid: tuple = field(default=(2, 1), metadata={"static": True})


NAMES = list("abcdefghij")
RECORDS = list(map(Record, X, Y.tolist(), NAMES))


@pytest.mark.parametrize("dataset", [RECORDS, Record(X, Y, NAMES)])
def test_dataclasses_keep_their_form(dataset):
    batch = list(pad.DataLoader(dataset, 4))[1]
    assert type(batch) is Record and batch.missing is None and batch.grid == (2, 1)
    assert batch.x.tolist() == X[4:8].tolist() and batch.y.tolist() == [4, 5, 6, 7]
    assert list(batch.name) == NAMES[4:8]


def test_dataclasses_inside_other_samples():
    records, labels = next(iter(pad.DataLoader([[x, 1] for x in RECORDS], 2)))
    assert records.x.shape == (2, 2) and labels.tolist() == [1, 1]


def test_dataclasses_that_cannot_be_batched():
    with pytest.raises(ValueError, match=r"static field `Record\.grid`"):
        list(pad.DataLoader([RECORDS[0], Record(X[0], 0, "a", grid=())], 2))
    with pytest.raises(ValueError, match="every sample must be a Record"):
        list(pad.DataLoader([RECORDS[0], (X[0], 0)], 2))
    with pytest.raises(TypeError, match=r"`Record\.y` must be one array"):
        pad.DataLoader(Record(X, {"y": Y}, NAMES))
