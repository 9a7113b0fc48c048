"""Which of eqopt's states each of Optax's corresponds to, for `migrate`.

The fields that two twins share have the same meaning. An equal name alone does not
promise that, so a state that is not listed here is not carried over.
"""

_SAME_NAME = (
    "ApplyIfFiniteState",
    "COCOBState",
    "ConditionallyMaskState",
    "ConditionallyTransformState",
    "DAdaptAdamWState",
    "MomoAdamState",
    "MomoState",
    "MultiStepsState",
    "ProdigyState",
    "SophiaState",
)

# Optax uses one class for several algorithms, where each has its own here.
TWINS: dict[str, tuple[str, ...]] = {name: (name,) for name in _SAME_NAME} | {
    "EmaState": ("ScaleByEMAState", "SignumState"),
    "FactoredState": ("AdafactorState",),
    "MadgradState": ("MADGRADState",),
    "ScaleByAdaDeltaState": ("AdadeltaState",),
    "ScaleByAdamState": (
        "AdamState",
        "AdamaxState",
        "ADOPTState",
        "LAMBState",
        "RAdamState",
        "YogiState",
    ),
    "ScaleByAdanState": ("AdanState",),
    "ScaleByAdemamixState": ("AdEMAMixState",),
    "ScaleByAmsgradState": ("AMSGradState",),
    "ScaleByBeliefState": ("AdaBeliefState", "ACPropState"),
    "ScaleByLionState": ("LionState",),
    "ScaleByNovogradState": ("NovoGradState",),
    "ScaleByRStdDevState": ("RMSPropState",),
    "ScaleByRStdDevWithCountState": ("RMSPropState",),
    "ScaleByRmsState": ("RMSPropState",),
    "ScaleByRmsWithCountState": ("RMSPropState",),
    "ScaleByRpropState": ("RpropState",),
    "ScaleByRssState": ("AdagradState",),
    "ScaleBySM3State": ("SM3State",),
    "ScaleBySimplifiedAdEMAMixState": ("SimplifiedAdEMAMixState",),
    "TraceState": ("TraceState", "LARSState"),
}

MOMENTUM = {"RMSPropState": "TraceState", "AdafactorState": "EmaState"}
"""For our states that hold a momentum too, the later stage that has it in Optax."""

COUNTS = {"ScaleByAdanState": "t", "ScaleBySimplifiedAdEMAMixState": "t"}
"""The field that counts steps, where it is not `count`."""
