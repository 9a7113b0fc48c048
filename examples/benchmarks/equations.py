"""Three small scientific problems in float64, each with a known answer."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Problem(NamedTuple):
    """`residuals(weights, vmap)`, the first weights for a seed, and the error."""

    residuals: Callable
    start: Callable
    error: Callable
    is_ode: bool = False


def network(layers, x):
    for weight, bias in layers[:-1]:
        x = jnp.tanh(weight @ x + bias)
    weight, bias = layers[-1]
    return (weight @ x + bias)[0]


def layers(seed, sizes, deviation):
    rng = np.random.default_rng(seed)
    return [
        tuple(jnp.asarray(rng.normal(0, deviation, shape)) for shape in ((m, n), (m,)))
        for n, m in zip(sizes, sizes[1:], strict=False)
    ]


def grid(xs, ys):
    return np.stack(np.meshgrid(xs, ys), -1).reshape(-1, 2)


def along(fn, axis):
    """The derivative of `fn`, a function of a point, along an axis."""
    return lambda x: jax.jvp(fn, (x,), (jnp.eye(2)[axis],))[1]


def relative(found, exact):
    return jnp.linalg.norm(found - exact) / np.linalg.norm(exact)


def poisson():
    """-laplacian(u) = 2 pi^2 sin(pi x) sin(pi y) on the unit square, 0 on its edge."""
    ticks = np.linspace(0, 1, 30)
    inside = grid(ticks[1:-1], ticks[1:-1])
    edge = np.concatenate([grid(ticks, [0, 1]), grid([0, 1], ticks)])
    tests = grid(*[np.linspace(0, 1, 50)] * 2)

    def exact(points):
        return np.sin(np.pi * points).prod(1)

    def residuals(weights, vmap=jax.vmap):
        def u(x):
            return network(weights, x)

        def laplacian(x):
            return sum(along(along(u, i), i)(x) for i in (0, 1))

        misfit = vmap(laplacian)(inside) + 2 * np.pi**2 * exact(inside)
        return misfit / len(inside) ** 0.5, vmap(u)(edge) * (4 / len(edge)) ** 0.5

    def error(weights):
        return relative(jax.vmap(network, (None, 0))(weights, tests), exact(tests))

    return Problem(residuals, lambda seed: layers(seed, (2, 32, 1), 0.1), error)


def burgers(viscosity=0.1):
    """u_t + u u_x = viscosity u_xx, from -sin(pi x), for |x| < 1 and t < 1."""
    inside = grid(np.linspace(-1, 1, 34)[1:-1], np.linspace(0, 1, 16) ** 1.5)
    tests = grid(np.linspace(-1, 1, 61), np.linspace(0, 1, 31))

    def exact(x, t):
        """By the Cole-Hopf transform, and Gauss-Hermite quadrature."""
        nodes, shares = np.polynomial.hermite.hermgauss(150)
        y = np.pi * (x[:, None] - np.sqrt(4 * viscosity * t[:, None]) * nodes)
        shares = shares * np.exp(-np.cos(y) / (2 * np.pi * viscosity))
        return -(np.sin(y) * shares).sum(1) / shares.sum(1)

    def solution(weights, point):
        x, t = point
        return t * (1 - x**2) * network(weights, point) - jnp.sin(np.pi * x)

    def residuals(weights, vmap=jax.vmap):
        def u(point):
            return solution(weights, point)

        def misfit(p):
            u_x = along(u, 0)
            return along(u, 1)(p) + u(p) * u_x(p) - viscosity * along(u_x, 0)(p)

        return vmap(misfit)(inside) / len(inside) ** 0.5

    def error(weights):
        return relative(jax.vmap(solution, (None, 0))(weights, tests), truth)

    truth = exact(*tests.T)
    return Problem(residuals, lambda seed: layers(seed, (2, 10, 10, 1), 0.5), error)


def lotka_volterra():
    """The four rates of a predator and its prey, from 40 counts of each."""
    import diffrax  # which the other problems do without

    times, truth = np.linspace(0, 10, 40), np.array([1.5, 1.0, 3.0, 1.0])

    def growth(t, y, rates):
        return y * jnp.stack([rates[0] - rates[1] * y[1], rates[3] * y[0] - rates[2]])

    def counts(log_rates):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(growth),
            diffrax.Tsit5(),
            times[0],
            times[-1],
            0.05,
            jnp.ones(2),
            jnp.exp(log_rates),
            saveat=diffrax.SaveAt(ts=times),
            adjoint=diffrax.ForwardMode(),
            throw=False,
        ).ys

    def start(seed):
        return jnp.log(truth) + np.random.default_rng(seed).normal(0, 0.2, 4)

    data = counts(jnp.log(truth))
    return Problem(
        lambda w, vmap=None: (counts(w) - data) / data.size**0.5,
        start,
        lambda w: relative(jnp.exp(w), truth),
        is_ode=True,
    )
