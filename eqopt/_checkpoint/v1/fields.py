"""The fields that the states of format version 1 lack, and version 2 has."""

import math

from ..added import Fields

IN_VERSION_2: Fields = {
    # No weight is found to differ from NaN, so none is taken to have been edited.
    "AbstractAnchoredState": {"anchor": math.nan},
    # These two were lacking inside an Optax chain.
    "KahanState": {"compensation": 0},
    "MasterWeightsState": {"master": 0},
    "MultiStepsState": {
        "acc_value": 0,
        "acc_weight": -1,
        "value_weight": 0,
        "skipped": 0,
        "skipped_in_a_row": 0,
    },
}
