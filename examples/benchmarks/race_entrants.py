"""Who runs in the race, and which of their settings are tuned."""

import dataclasses
import functools
from collections.abc import Callable

import eqopt
from eqopt import schedules, select

HIDDEN = select.path("blocks") & select.matrices
VIEWS = {select.path("*.qkv"): eqopt.View(split=3)}
WIDTH = 64

RATES = [float(f"{2 ** (n / 2) / 1000:.2g}") for n in range(-4, 24)]
# The values that a search may try. It moves one rung at a time.
LADDERS = {
    "rate": RATES,  # of the hidden matrices
    "rest": RATES[::2],  # the rate of the embedding, the gains and the head
    "b1": [0.0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.975, 0.99],
    "b2": [0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.997, 0.999],
    "decay": [0.0, 0.03, 0.1, 0.2, 0.4, 0.8, 1.6],
    "warmup": [0.0, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4],  # a share of the run
    "cooldown": [0.1, 0.2, 0.4, 0.6, 0.8, 1.0],  # a share of what follows the warm-up
    "end": [0.0, 0.03, 0.1, 0.2, 0.4],  # the last rate over the peak
    "lookahead": [0.0, 0.15, 0.3, 0.5, 0.7, 0.9],
    "floor": [0.0, 0.1, 0.2, 0.3825, 0.6, 1.0],
}


@dataclasses.dataclass(frozen=True)
class Entrant:
    """An optimizer as a function of its settings, and where their search starts."""

    build: Callable[..., eqopt.AbstractOptimizer]
    start: dict[str, float]
    trials: int = 16
    share: float = 0.6  # the length of a trial, over AdamW's


def schedule(s, peak):
    warmup = round(s.warmup * s.steps)
    cooldown = round(s.cooldown * (s.steps - warmup))
    end = getattr(s, "end", 0.0) * peak
    return schedules.WarmupStableDecay(peak, warmup, s.steps, cooldown, end_value=end)


def with_rest(s, hidden, b1=0.8, b2=0.95):
    """`hidden` for the matrices of the blocks, and Adam for the other leaves."""
    rest = eqopt.Adam(schedule(s, s.rest), b1, b2)
    return eqopt.Route((HIDDEN, hidden), default=rest)


def adamw(s, wrapper=lambda opt: opt):
    hidden = eqopt.AdamW(schedule(s, s.rate), s.b1, s.b2, weight_decay=s.decay)
    return with_rest(s, wrapper(hidden), s.b1, s.b2)


def matrix(cls, s, **options):
    """Any optimizer whose first arguments are a rate and one or two decays."""
    betas = [s.b1, s.b2] if hasattr(s, "b2") else [s.b1]
    options = {"weight_decay": s.decay, "views": VIEWS} | options
    return with_rest(s, cls(schedule(s, s.rate), *betas, **options))


def dion2(s):
    options = {"decay": s.b1, "weight_decay": s.decay, "views": VIEWS}
    return with_rest(s, eqopt.Dion2(schedule(s, s.rate), **options))


def low_rank(s):
    return adamw(s, lambda opt: eqopt.LowRank(opt, rank=WIDTH // 4, every=20))


def apollo(s):
    options = {"b1": s.b1, "b2": s.b2, "weight_decay": s.decay}
    return with_rest(s, eqopt.APOLLO(schedule(s, s.rate), WIDTH // 4, **options))


def record(s, without=None):
    """The recipe of modded-nanogpt's record, with its windows scaled to the run."""
    cls = eqopt.Muon if without == "SOAP's bases" else eqopt.SOAPMuon
    opt = cls(schedule(s, s.rate), s.b1, views=VIEWS)
    if without != "RadialBrake":
        opt = eqopt.RadialBrake(opt, floor=s.floor)
    opt = with_rest(s, opt)
    if without != "EMANesterov":
        decay, window = 1 - 10 / s.steps, (0.1 * s.steps, 0.7 * s.steps)
        opt = eqopt.EMANesterov(opt, s.lookahead, decay, *window)
    if without != "EMA":
        decay, start = 1 - 18 / s.steps, round(0.85 * s.steps)
        opt = eqopt.EMA(opt, decay, False, start_step=start, blend=0.6)
    return opt


def entrant(cls, start, **options):
    return Entrant(functools.partial(matrix, cls, **options), start)


ADAM = dict(
    rate=0.008, rest=0.016, b1=0.8, b2=0.95, warmup=0.1, cooldown=0.6, decay=0.1
)
MUON = dict(rate=0.032, rest=0.016, b1=0.8, warmup=0.02, cooldown=0.6, decay=0.03)
RECORD = dict(rate=0.032, rest=0.016, b1=0.8, lookahead=0.3, floor=0.3825, end=0.1)

ENTRANTS = {
    "AdamW": Entrant(adamw, ADAM | {"end": 0.0}, trials=48, share=1.0),
    "SOAPMuon, light": entrant(
        eqopt.SOAPMuon, MUON | {"b2": 0.9}, precondition_every=4, max_precond_dim=WIDTH
    ),
    "Muon": entrant(eqopt.Muon, MUON),
    "SOAPMuon": entrant(eqopt.SOAPMuon, MUON | {"b2": 0.9}),
    "record": Entrant(record, RECORD | {"cooldown": 0.6, "warmup": 0.02}),
    "NorMuon": entrant(eqopt.NorMuon, MUON),
    "SOAP": entrant(eqopt.SOAP, ADAM | {"warmup": 0.05}, precondition_every=4),
}
# These run for as long as AdamW, and are judged by their loss and their state.
SMALL = ADAM | {"rest": 0.064, "warmup": 0.2}
FRUGAL = {
    "LowRank(AdamW)": Entrant(low_rank, SMALL, trials=10, share=1.0),
    "APOLLO": Entrant(apollo, SMALL, trials=10, share=1.0),
    "Dion2": Entrant(dion2, MUON | {"rate": 0.064}, trials=10, share=1.0),
}
PARTS = "SOAP's bases", "RadialBrake", "EMANesterov", "EMA"
ABLATIONS = {
    f"record without {part}": Entrant(functools.partial(record, without=part), {})
    for part in PARTS
}
