import eqopt
from eqopt import select

MOMENTUM = eqopt.SGD(0.1, 0.5, weight_decay=0.1)

OPTIMIZERS = {
    "Multiply": eqopt.Multiply(
        eqopt.EMA(MOMENTUM),
        {select.matrices: eqopt.schedules.Linear(0.5, 1.0, 8), True: 0.5},
        weight_decay={select.matrices: 2.0},
    ),
    "Stacked": eqopt.Stacked(
        eqopt.LAMB(0.01), {select.path("none", required=False): 1}
    ),
    "Stacked-rows": eqopt.Stacked(
        eqopt.LAMB(0.01), select.path("matrix", required=False)
    ),
    "Freeze-slice": eqopt.Freeze(MOMENTUM, select.path("matrix", required=False)[:1]),
}
