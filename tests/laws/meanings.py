"""What each wrapper means, in plain NumPy and float64.

Weights and gradients are dicts. `step` gives the next weights. Those that can give a
direction, a rate and a decay apart do so in `parts`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Loss(NamedTuple):
    value: float
    gradient: Callable | None


def zipped(fn, tree, *rest):
    return {k: fn(x, *(other[k] for other in rest)) for k, x in tree.items()}


def norm(tree):
    return np.sqrt(sum((x**2).sum() for x in tree.values()))


class Stepping:
    frozen = frozenset()

    def step(self, w, g, loss):
        parts = self.parts(w, g, loss).items()
        return w | {
            k: w[k] - rate * (u + decay * w[k]) for k, (u, rate, decay) in parts
        }

    def evaluated(self, w):
        return w


class Base(Stepping):
    """Momentum, halved for a stack, and decay, at a rate that falls with the loss."""

    def __init__(self, rate):
        self.rate, self.mu, self.stacks = rate, {}, ()

    def halve_rate(self):
        self.rate /= 2

    def stack(self, name):
        self.stacks = (name,)

    def parts(self, w, g, loss):
        self.mu = {k: 0.5 * self.mu.get(k, 0) + 0.5 * g[k] for k in w}
        rate = self.rate / (1 + max(loss.value, -loss.value / 2))
        return {
            k: (u / (1 + (k in self.stacks)), rate, 0.1) for k, u in self.mu.items()
        }


class Same:
    """A wrapper that changes no number."""

    stacks = ()

    def __init__(self, inner):
        self.inner, self.frozen, self.calls, self.left = inner, inner.frozen, 0, None

    def parts(self, w, g, loss):
        return self.inner.parts(w, g, loss)

    def step(self, w, g, loss):
        return self.inner.step(w, g, loss)

    def evaluated(self, w):
        return self.inner.evaluated(w)

    def halve_rate(self):
        self.inner.halve_rate()

    def stack(self, name):
        """Take each row of this leaf for a layer of its own."""
        self.stacks = (name,)
        self.inner.stack(name)

    def free(self, tree):
        return {k: x for k, x in tree.items() if k not in self.frozen}

    def following(self, copy, w):
        """A copy of the weights moves as far as they were edited since a step."""
        if self.left is None:
            return self.free(w)
        return zipped(lambda c, now, then: c + now - then, copy, w, self.left)


class Halved(Same):
    def __init__(self, inner):
        super().__init__(inner)
        inner.halve_rate()


class Stacked(Same):
    def __init__(self, inner):
        super().__init__(inner)
        inner.stack("a")


class Flatten(Same):
    def stack(self, name):
        """One vector has no layers."""


class Masked(Same):
    """`inner` steps all leaves but `c`, which plain SGD steps."""

    rate = 0.01

    def halve_rate(self):
        self.rate /= 2
        self.inner.halve_rate()

    def inside(self, tree):
        return {k: x for k, x in tree.items() if k != "c"}

    def step(self, w, g, loss):
        def gradient(part):
            return self.inside(loss.gradient(w | part))

        new = self.inner.step(
            self.inside(w), self.inside(g), Loss(loss.value, gradient)
        )
        return new | {k: w[k] - self.rate * g[k] for k in w.keys() - new.keys()}

    def evaluated(self, w):
        return w | self.inner.evaluated(self.inside(w))


class Guard(Same):
    def step(self, w, g, loss):
        return self.inner.step(w, g, loss) if np.isfinite(norm(g)) else w


class SkipSpikes(Same):
    recent = ()

    def step(self, w, g, loss):
        window, now = np.array(self.recent[-16:]), (loss.value, norm(g))
        self.recent = (*self.recent, now)
        if len(window) >= 7 and any(now > window.mean(0) + 6 * window.std(0, ddof=1)):
            return w
        return self.inner.step(w, g, loss)


class Clip(Same):
    def clipped(self, g, loss):
        def clip(g):
            return zipped(lambda x: x * min(1, 100 / norm(g)), g)

        def gradient(w):
            return clip(loss.gradient(w))

        return clip(g), Loss(loss.value, gradient)

    def parts(self, w, g, loss):
        return self.inner.parts(w, *self.clipped(g, loss))

    def step(self, w, g, loss):
        return self.inner.step(w, *self.clipped(g, loss))


class Freeze(Same):
    def __init__(self, inner):
        super().__init__(inner)
        self.frozen = frozenset("b")

    def inside(self, w, g, loss):
        def gradient(part):
            return self.free(loss.gradient(w | part))

        return self.free(w), self.free(g), Loss(loss.value, gradient)

    def parts(self, w, g, loss):
        return self.inner.parts(*self.inside(w, g, loss))

    def step(self, w, g, loss):
        return w | self.inner.step(*self.inside(w, g, loss))

    def evaluated(self, w):
        return w | self.inner.evaluated(self.free(w))


class Maximize(Same):
    def step(self, w, g, loss):
        def gradient(w):
            return zipped(np.negative, loss.gradient(w))

        return self.inner.step(w, zipped(np.negative, g), Loss(-loss.value, gradient))


class Proximal(Same):
    def step(self, w, g, loss):
        return w | {
            k: (w[k] - rate * (u + decay * w[k])) / (1 + rate)
            for k, (u, rate, decay) in self.inner.parts(w, g, loss).items()
        }


class MultiSteps(Same):
    first = None

    def step(self, w, g, loss):
        if self.first is None:
            self.first = g, loss.value
            return w
        (old, value), self.first = self.first, None
        mean = zipped(lambda x, y: (x + y) / 2, g, old)
        return self.inner.step(w, mean, Loss((value + loss.value) / 2, None))


class ConditionallyMask(Same):
    def otherwise(self, w, g):
        return w

    def step(self, w, g, loss):
        self.calls += 1
        return self.inner.step(w, g, loss) if self.calls % 3 else self.otherwise(w, g)


class ConditionallyTransform(ConditionallyMask):
    def otherwise(self, w, g):
        return zipped(np.add, w, g)


class Average(Same):
    path = ()

    def shares(self):
        return np.ones(len(self.path))

    def step(self, w, g, loss):
        self.path = (*self.path, w := self.inner.step(w, g, loss))
        return w

    def evaluated(self, w):
        paths = {k: [x[k] for x in self.path] for k in self.free(w)}
        return w | zipped(lambda xs: np.average(xs, 0, self.shares()), paths)


class EMA(Average):
    def shares(self):
        return 0.8 ** np.arange(len(self.path))[::-1]


class Lookahead(Same):
    slow = None

    def step(self, w, g, loss):
        self.slow, self.calls = self.following(self.slow, w), self.calls + 1
        w = self.inner.step(w, g, loss)
        if self.calls % 4 == 0:
            self.slow = zipped(lambda s, x: (s + x) / 2, self.slow, w)
            w = w | self.slow
        self.left = w
        return w

    def evaluated(self, w):
        return w | self.following(self.slow, w)


class DiLoCo(Lookahead):
    b = None

    def step(self, w, g, loss):
        self.slow, self.calls = self.following(self.slow, w), self.calls + 1
        w, self.b = self.inner.step(w, g, loss), self.b or dict.fromkeys(w, 0)
        if self.calls % 4 == 0:
            for k, d in zipped(np.subtract, self.slow, w).items():
                self.b[k] = 0.5 * self.b[k] + d
                self.slow[k] = self.slow[k] - 0.7 * (d + 0.5 * self.b[k])
            w = w | self.slow
        self.left = w
        return w


class EMANesterov(Same):
    def __init__(self, inner):
        super().__init__(inner)
        self.e, self.ahead, self.top = {}, {}, 0

    def step(self, y, g, loss):
        x, new, self.calls = self.evaluated(y), dict(y), self.calls + 1
        for k, (u, rate, decay) in self.inner.parts(y, g, loss).items():
            new[k], self.top = y[k] - rate * (u + decay * y[k]), max(self.top, rate)
            self.e[k] = 0.8 * self.e.get(k, 0) + 0.2 * (new[k] - x[k])
            self.ahead[k] = (self.calls >= 3) * 0.5 * rate / self.top * self.e[k]
        return {k: x + self.ahead.get(k, 0) for k, x in new.items()}

    def evaluated(self, y):
        return {k: x - self.ahead.get(k, 0) for k, x in y.items()}


class SAM(Same):
    start = None

    def climbed(self, w, g):
        g = self.free(g)
        return w | zipped(lambda x, y: y + 0.05 * x / norm(g), g, w)

    def step(self, w, g, loss):
        self.calls += 1
        if self.calls % 2:
            self.start, self.left = self.free(w), self.climbed(w, g)
            return self.left
        return self.inner.step(w | self.following(self.start, w), g, loss)

    def evaluated(self, w):
        is_away = self.calls % 2
        return self.inner.evaluated(w | self.following(self.start, w) if is_away else w)


class OpaqueSAM(SAM):
    def step(self, w, g, loss):
        return self.inner.step(w, loss.gradient(self.climbed(w, g)), loss)


class ScheduleFree(Same):
    x = z = None

    def __init__(self, inner):
        super().__init__(inner)
        self.top = self.total = 0

    def step(self, w, g, loss):
        self.x, self.z = self.following(self.x, w), self.following(self.z, w)
        parts = self.inner.parts(w, g, loss)
        self.top = max(self.top, *(rate for _, rate, _ in parts.values()))
        self.total += self.top**2
        for k, (u, rate, decay) in parts.items():
            self.z[k] = self.z[k] - rate * (u + decay * w[k])
            self.x[k] = self.x[k] + self.top**2 / self.total * (self.z[k] - self.x[k])
        self.left = w | zipped(lambda x, z: 0.9 * x + 0.1 * z, self.x, self.z)
        return self.left

    def evaluated(self, w):
        return w | self.following(self.x, w)


class Revising(Stepping, Same):
    def parts(self, w, g, loss):
        parts = self.inner.parts(w, g, loss).items()
        return {k: self.by_layer(k, w[k], g[k], *part) for k, part in parts}

    def by_layer(self, name, w, g, u, rate, decay):
        if name not in self.stacks:
            return self.revised(w, g, u, rate, decay)
        layers = zip(*np.broadcast_arrays(w, g, u, decay), strict=True)
        parts = [self.revised(w, g, u, rate, decay) for w, g, u, decay in layers]
        return np.stack([x[0] for x in parts]), rate, np.stack([x[2] for x in parts])


class Cautious(Revising):
    def revised(self, w, g, u, rate, decay):
        kept = u * g > 0
        return u * kept / max(kept.mean(), 1e-3), rate, decay


class CautiousWeightDecay(Revising):
    def revised(self, w, g, u, rate, decay):
        return u, rate, decay * (u * w >= 0)


class Hyperball(Revising):
    radius = None

    def revised(self, w, g, u, rate, decay):
        if w.ndim < 2:
            return u, rate, decay
        self.radius = self.radius or np.linalg.norm(w)
        moved = w - rate * self.radius * u / np.linalg.norm(u)
        return (w - self.radius * moved / np.linalg.norm(moved)) / rate, rate, 0


class RadialBrake(Revising):
    def revised(self, w, g, u, rate, decay):
        if w.ndim < 2:
            return u, rate, decay
        size = np.linalg.norm
        u = u - 0.5 * min(np.vdot(u, w), 0) / size(w) ** 2 * w
        u = u * np.maximum(1, 0.3825 * size(w, axis=1) / size(u, axis=1))[:, None]
        radius, moved = size(w) - rate * np.vdot(u, w) / size(w), w - rate * u
        moved = radius * moved / size(moved) * (1 - rate * 0.025 * (u * w > 0))
        return (w - moved) / rate, rate, 0


class RelativeSteps(Revising):
    def __init__(self, inner):
        super().__init__(inner)
        self.first = {}

    def by_layer(self, name, w, g, u, rate, decay):
        axes = tuple(range(name in self.stacks, w.ndim))
        first = self.first.setdefault(name, w)
        mean = first.mean(axes, keepdims=True)
        origin = mean * (mean.size < w.size)
        now, then = (
            np.sqrt(((x - origin) ** 2).mean(axes, keepdims=True)) for x in (w, first)
        )
        u = u / np.maximum(1, np.sqrt((u**2).mean(axes, keepdims=True)) / 2)
        return u * np.maximum(now, np.maximum(then, abs(origin) / 10)), rate, decay
