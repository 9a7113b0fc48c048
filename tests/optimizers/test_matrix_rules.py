"""The matrix rules that PyPI has no reference for, beside NumPy in float64.

Each reference yields a direction for each gradient.
"""

import itertools

import equinox as eqx
import jax
import numpy as np
import pytest

import eqopt
from tests.helpers import assert_close, run

pytestmark = pytest.mark.usefixtures("x64")
norm = np.linalg.norm


def polar(x):
    u, _, vh = np.linalg.svd(x, full_matrices=False)
    return u @ vh


def rms(x, **axes):
    return np.sqrt(np.mean(x**2, **axes))


def eigenvectors(factor):
    return np.linalg.eigh(factor)[1][:, ::-1]


def normuon(grads):
    m = v = 0
    for g in grads:
        m = 0.95 * m + 0.05 * g
        o = polar(0.95 * m + 0.05 * g)
        v = 0.9 * v + 0.1 * np.mean(o**2, 1, keepdims=True)
        n = o / (np.sqrt(v) + 1e-10)
        yield max(1, len(g) / len(g.T)) ** 0.5 * n * norm(o) / (norm(n) + 1e-10)


def soap(grads, sides=(0, 1)):
    def gram(g, side):
        return g.T @ g if side else g @ g.T

    factors = {side: 0.1 * gram(grads[0], side) for side in sides}
    q = [np.eye(n) for n in grads[0].shape]
    for side in sides:
        q[side] = eigenvectors(factors[side])
    m = v = 0 * grads[0]
    yield None
    for k, g in enumerate(grads[1:], 1):
        m, v = 0.95 * m + 0.05 * g, 0.95 * v + 0.05 * (q[0].T @ g @ q[1]) ** 2
        size = np.sqrt(v / (1 - 0.95**k)) + 1e-8
        yield q[0] @ (q[0].T @ m @ q[1] / (1 - 0.95**k) / size) @ q[1].T
        for side in sides:
            factors[side] = 0.9 * factors[side] + 0.1 * gram(g, side)
            if k % 3 == 0:
                y = factors[side] @ q[side]
                order = np.argsort(-np.diag(q[side].T @ y))
                q[side], v = np.linalg.qr(y[:, order])[0], v.take(order, side)


def soap_muon(grads):
    """For a tall matrix, of which only the short side is rotated."""
    m = v = right = 0
    for t, g in enumerate(grads):
        m, right = 0.95 * m + 0.05 * g, 0.9 * right + 0.1 * g.T @ g
        d = 0.95 * m + 0.05 * g
        if t == 0:
            q = eigenvectors(right)
        else:
            v = 0.9 * v + 0.1 * (d @ q) ** 2
            d = d @ q / np.sqrt(v) @ q.T
        yield (len(g) / len(g.T)) ** 0.5 * polar(d)
        if t and t % 3 == 0:
            order = np.argsort(-np.diag(q.T @ right @ q))
            q, v = np.linalg.qr(right @ q[:, order])[0], v[:, order]


def low_rank_lion(grads):
    m, p = 0, None
    for t, g in enumerate(grads):
        if t % 5 == 0:
            new = np.linalg.svd(g)[0][:, :2]
            p = new if p is None else new * np.sign((new * p).sum(0))
        yield 0.5 * p @ np.sign(0.9 * m + 0.1 * p.T @ g)
        m = 0.99 * m + 0.01 * p.T @ g


def kl(grads, is_soap):
    g, b = grads[0], 0.9 if is_soap else 0.98
    (p, q), m, v = g.shape, 0, 0
    left, right = (1 - b) * g @ g.T / q, (1 - b) * g.T @ g / p
    ql, qr = eigenvectors(left), eigenvectors(right)
    a, c = np.full(p, 0.1), np.full(q, 0.1)
    yield None
    for k, g in enumerate(grads[1:], 1):
        m, h = 0.9 * m + 0.1 * g, (ql.T @ g @ qr) ** 2
        v = 0.98 * v + 0.02 * h
        size = np.sqrt(v if is_soap else np.outer(a, c))
        yield ql @ (ql.T @ m @ qr / (size + 1e-8)) @ qr.T
        left = b * left + (1 - b) * g @ (qr / c @ qr.T) @ g.T / q
        right = b * right + (1 - b) * g.T @ (ql / a @ ql.T) @ g / p
        a, c = (
            np.maximum(0.01, b * a + (1 - b) * (h / c).mean(1)),
            np.maximum(0.01, b * c + (1 - b) * (h.T / a).mean(1)),
        )
        if k % 3 == 0:
            ql, qr = np.linalg.qr(left @ ql)[0], np.linalg.qr(right @ qr)[0]


def shampoo_block(grads, graft):
    def root(factor):
        w, q = np.linalg.eigh(factor)
        return q * (w - min(w[0], 0) + 1e-12) ** -0.25 @ q.T

    m = v = left = right = 0
    for t, g in enumerate(grads, 1):
        m, v = 0.9 * m + 0.1 * g, 0.9 * v + 0.1 * g**2
        left, right = 0.9 * left + 0.1 * g @ g.T, 0.9 * right + 0.1 * g.T @ g
        bias = 1 - 0.9**t
        adam = m / bias / (np.sqrt(v / bias) + 1e-8)
        if t % 4 == 0:
            roots = root(left / bias), root(right / bias)
        u = adam if t < 4 else roots[0] @ (m / bias) @ roots[1]
        yield u * norm(adam) / norm(u) if graft else u


def shampoo(grads, graft):
    grads = np.array(grads)
    out = np.zeros_like(grads)
    for i, j in itertools.product(*(range(0, n, 4) for n in grads.shape[1:])):
        block = np.s_[:, i : i + 4, j : j + 4]
        out[block] = list(shampoo_block(grads[block], graft))
    return out


RATE = dict(learning_rate=0.02, weight_decay=0.1)
EVERY = RATE | dict(precondition_every=3)
BLOCKS = RATE | dict(b2=0.9, precondition_every=4, block_size=4)
CASES = {
    "NorMuon": (
        eqopt.NorMuon(b2=0.9, orthogonalize=eqopt.ExactPolar(), **RATE),
        normuon,
        (3, 7),
    ),
    "SOAP": (eqopt.SOAP(shampoo_beta=0.9, **EVERY), soap, (5, 5)),
    "one-sided SOAP": (
        eqopt.SOAP(shampoo_beta=0.9, max_precond_dim=4, **EVERY),
        lambda grads: soap(grads, [1]),
        (9, 4),
    ),
    "one-sided SOAPMuon": (
        eqopt.SOAPMuon(orthogonalize=eqopt.ExactPolar(), max_precond_dim=4, **EVERY),
        soap_muon,
        (9, 4),
    ),
    "LowRank": (eqopt.LowRank(eqopt.Lion(**RATE), 2, 5, 0.5), low_rank_lion, (4, 7)),
    "KLShampoo": (eqopt.KLShampoo(**EVERY), lambda grads: kl(grads, False), (5, 5)),
    "KLSOAP": (
        eqopt.KLSOAP(shampoo_beta=0.9, **EVERY),
        lambda grads: kl(grads, True),
        (5, 5),
    ),
    "Shampoo": (eqopt.Shampoo(**BLOCKS), lambda grads: shampoo(grads, True), (10, 7)),
    "Shampoo, no graft": (
        eqopt.Shampoo(graft=False, **BLOCKS),
        lambda grads: shampoo(grads, False),
        (4, 8),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_numpy(name):
    opt, reference, shape = CASES[name]
    w, *grads = np.random.default_rng(0).normal(size=(13, *shape))
    actual, _ = run(opt, w, grads)
    for u in reference(grads):
        w = w if u is None else w - 0.02 * (u + 0.1 * w)
    assert_close(actual, w, 1e-9)


def test_scion_gives_each_kind_of_leaf_its_norm():
    key, rng = jax.random.key(0), np.random.default_rng(0)
    model = {
        "embed": eqx.nn.Embedding(5, 3, key=key),
        "conv": eqx.nn.Conv1d(2, 8, 3, use_bias=False, key=key),
        "head": eqx.nn.Linear(3, 5, use_bias=False, key=key),
        "gain": np.ones(4),
    }
    g = jax.tree.map(lambda x: rng.normal(size=x.shape), model)
    options = dict(momentum=0.0, radius=2.0, orthogonalize=eqopt.ExactPolar())
    opt = eqopt.Route(
        (eqopt.select.path("head"), eqopt.Scion(0.1, norm="sign", **options)),
        default=eqopt.Scion(0.1, **options),
    )
    conv, embed = g["conv"].weight, g["embed"].weight
    directions = [
        (8 / 2) ** 0.5 / 3 * polar(conv.reshape(8, 6)).reshape(conv.shape),
        embed / (rms(embed, axis=1, keepdims=True)),
        g["gain"] / (rms(g["gain"])),
        np.sign(g["head"].weight) / 3,
    ]
    pairs = zip(jax.tree.leaves(model), directions, strict=True)
    expected = [0.9 * w - 0.2 * u for w, u in pairs]
    assert_close(jax.tree.leaves(run(opt, model, [g])[0]), expected, 1e-9)


@pytest.mark.parametrize("limit", [8192, 1])
@pytest.mark.parametrize("scale", [1e-3, 1e2])
def test_kron_whitens_noise(limit, scale):
    opt, w = eqopt.Kron(1.0, b1=0.0, max_precond_dim=limit), np.zeros((8, 12))
    grads = scale * np.random.default_rng(0).normal(size=(300, 8, 12))
    state, sizes = opt.init(w), []
    for g in grads:
        update, state = opt.update(g, state)
        sizes.append(rms(update))
    assert 0.9 < np.mean(sizes[-50:]) < 1.1
