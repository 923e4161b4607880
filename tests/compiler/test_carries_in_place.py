"""A loop changes a large carry in place only where that is what its body means."""

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.backends.cpu.lowering import control

X = np.sin(np.arange(100.0))


def assigned(i, u):
    u[i] = u[i + 1] * 2
    u[-1] = 1
    return u


def added_at(i, u):
    np.add.at(u, np.stack([i, i, 7]), u[:3])
    return u


def added_to(i, u):
    return pad.grad(lambda v: (v[i] * u[0]).sum())(u) + u


def fixed_ends(i, u):
    change = 0.1 * np.diff(u, prepend=0)
    change[0] = 0
    return u + change


def scattered(i, u):
    return pad.vjp(lambda v: v[::-1], u)[1](u)[0]


def assigned_and_added(i, u):
    v = u.copy()
    v[i] = 0
    return u + v


@pytest.mark.parametrize(
    ("body", "in_place"),
    [
        *((body, True) for body in (assigned, added_at, added_to)),
        *((body, False) for body in (fixed_ends, scattered, assigned_and_added)),
    ],
)
def test_what_is_updated_in_place(body, in_place, monkeypatch):
    found, find = [], control._updates_in_place
    monkeypatch.setattr(control, "_updates_in_place", lambda x: found.append(find(x)) or found[-1])

    def function(u):
        return pad.fori_loop(0, 5, body, pad.array(u))

    np.testing.assert_allclose(pad.jit(function)(X), function(X).data)
    assert any(found) == in_place
