"""Optimizers for Equinox."""

from . import compat, control, schedules, select, testing, tree
from ._combinators.chain import Chain
from ._combinators.graft import Graft
from ._combinators.merge import Merge
from ._combinators.parallel import Parallel
from ._combinators.partition import Partition
from ._combinators.reorder import Reorder
from ._combinators.route import Route
from ._core.bridge import from_optax, to_optax
from ._core.call import Step
from ._core.fields import Decay, Fraction, Hyper, NonNegative, Positive
from ._core.optimizer import AbstractOptimizer
from ._core.rule import AbstractRule, Leaf
from ._core.state import AbstractCountedState
from ._core.views import View
from ._optimizers.acprop import ACProp
from ._optimizers.adabelief import AdaBelief, ScaleByBelief
from ._optimizers.adadelta import Adadelta, ScaleByAdadelta
from ._optimizers.adafactor import Adafactor, ScaleByFactoredRms
from ._optimizers.adagrad import Adagrad, ScaleByRss
from ._optimizers.adam import Adam, AdamW, ScaleByAdam
from ._optimizers.adam_atan2 import AdamAtan2
from ._optimizers.adam_mini import AdamMini
from ._optimizers.adamax import Adamax, AdamaxW, ScaleByAdamax
from ._optimizers.adan import Adan, ScaleByAdan
from ._optimizers.ademamix import AdEMAMix
from ._optimizers.adopt import ADOPT
from ._optimizers.amsgrad import AMSGrad, ScaleByAmsgrad
from ._optimizers.cocob import COCOB
from ._optimizers.dadapt import DAdaptAdamW
from ._optimizers.dog import DoG, DoWG
from ._optimizers.fromage import Fromage
from ._optimizers.kl_shampoo import KLSOAP, KLShampoo
from ._optimizers.kron import Kron
from ._optimizers.lamb import LAMB
from ._optimizers.lars import LARS
from ._optimizers.lbfgs import LBFGS
from ._optimizers.lion import Lion, ScaleByLion
from ._optimizers.madgrad import MADGRAD
from ._optimizers.mars import MARS
from ._optimizers.momo import Momo, MomoAdam
from ._optimizers.muon import Muon
from ._optimizers.nadam import NAdam, NAdamW
from ._optimizers.noisy_sgd import NoisySGD
from ._optimizers.normuon import NorMuon
from ._optimizers.novograd import NovoGrad, ScaleByNovograd
from ._optimizers.optimistic_adam import OptimisticAdam
from ._optimizers.optimistic_gradient import (
    OptimisticGradientDescent,
    ScaleByOptimisticGradient,
)
from ._optimizers.orthogonalize import ExactPolar, NewtonSchulz, PolarExpress
from ._optimizers.polyak import PolyakSGD
from ._optimizers.prodigy import Prodigy
from ._optimizers.radam import RAdam, ScaleByRadam
from ._optimizers.rmsprop import RMSProp, ScaleByRms, ScaleByStddev
from ._optimizers.rprop import Rprop, ScaleByRprop
from ._optimizers.scion import Scion
from ._optimizers.sgd import SGD, Trace
from ._optimizers.shampoo import Shampoo
from ._optimizers.sign_sgd import ScaleBySign, SignSGD
from ._optimizers.signum import Signum
from ._optimizers.simplified_ademamix import SimplifiedAdEMAMix
from ._optimizers.sm3 import SM3, ScaleBySM3
from ._optimizers.soap import SOAP
from ._optimizers.sophia import Sophia
from ._optimizers.stable_adamw import StableAdamW
from ._optimizers.yogi import ScaleByYogi, Yogi
from ._tools.checkpoint import load, save
from ._tools.describe import describe
from ._tools.eval_params import eval_params
from ._tools.fit import fit
from ._tools.loss_scale import loss_scale
from ._tools.make_step import make_step
from ._tools.metrics import metrics
from ._tools.migrate import migrate
from ._tools.replace import replace
from ._transforms.block import (
    ClipByBlockRms,
    ScaleByParamBlockNorm,
    ScaleByParamBlockRms,
)
from ._transforms.clip import Clip
from ._transforms.decay import AddDecayedWeights
from ._transforms.ema import ScaleByEMA
from ._transforms.global_norm import ClipByGlobalNorm
from ._transforms.noise import AddNoise
from ._transforms.normalize import Normalize
from ._transforms.project import Project
from ._transforms.reduce_on_plateau import ReduceOnPlateau
from ._transforms.scale import Scale, ScaleByLearningRate, ScaleBySchedule
from ._transforms.trust_ratio import ScaleByTrustRatio
from ._transforms.unitwise import AdaptiveGradClip, Centralize
from ._transforms.zero_nans import ZeroNaNs
from ._wrappers.apply_if_finite import ApplyIfFinite, ApplyIfFiniteState
from ._wrappers.average import EMA, Average
from ._wrappers.cautious import Cautious, CautiousWeightDecay
from ._wrappers.compress_state import CompressState
from ._wrappers.conditional import (
    ConditionallyMask,
    ConditionallyMaskState,
    ConditionallyTransform,
    ConditionallyTransformState,
    ConditionFn,
)
from ._wrappers.flatten import Flatten
from ._wrappers.freeze import Freeze
from ._wrappers.hyperball import Hyperball
from ._wrappers.kahan import Kahan
from ._wrappers.lookahead import Lookahead
from ._wrappers.loss_scale import LossScale
from ._wrappers.masked import Masked, MaskedState
from ._wrappers.master_weights import MasterWeights
from ._wrappers.multi_steps import MultiSteps, MultiStepsState
from ._wrappers.sam import SAM
from ._wrappers.schedule_free import ScheduleFree
from ._wrappers.shard_state import ShardState
from ._wrappers.skip import (
    ShouldSkipUpdateFunction,
    skip_large_updates,
    skip_not_finite,
)
from ._wrappers.stochastic_rounding import StochasticRounding

__all__ = [
    "ACProp",
    "ADOPT",
    "AMSGrad",
    "AbstractCountedState",
    "AbstractOptimizer",
    "AbstractRule",
    "AdEMAMix",
    "AdaBelief",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamAtan2",
    "AdamMini",
    "AdamW",
    "Adamax",
    "AdamaxW",
    "Adan",
    "AdaptiveGradClip",
    "AddDecayedWeights",
    "AddNoise",
    "ApplyIfFinite",
    "ApplyIfFiniteState",
    "Average",
    "COCOB",
    "Cautious",
    "CautiousWeightDecay",
    "Centralize",
    "Chain",
    "Clip",
    "ClipByBlockRms",
    "ClipByGlobalNorm",
    "CompressState",
    "ConditionFn",
    "ConditionallyMask",
    "ConditionallyMaskState",
    "ConditionallyTransform",
    "ConditionallyTransformState",
    "DAdaptAdamW",
    "Decay",
    "DoG",
    "DoWG",
    "EMA",
    "ExactPolar",
    "Flatten",
    "Fraction",
    "Freeze",
    "Fromage",
    "Graft",
    "Hyper",
    "Hyperball",
    "KLSOAP",
    "KLShampoo",
    "Kahan",
    "Kron",
    "LAMB",
    "LARS",
    "LBFGS",
    "Leaf",
    "Lion",
    "Lookahead",
    "LossScale",
    "MADGRAD",
    "MARS",
    "Masked",
    "MaskedState",
    "MasterWeights",
    "Merge",
    "Momo",
    "MomoAdam",
    "MultiSteps",
    "MultiStepsState",
    "Muon",
    "NAdam",
    "NAdamW",
    "NewtonSchulz",
    "NoisySGD",
    "NonNegative",
    "NorMuon",
    "Normalize",
    "NovoGrad",
    "OptimisticAdam",
    "OptimisticGradientDescent",
    "Parallel",
    "Partition",
    "PolarExpress",
    "PolyakSGD",
    "Positive",
    "Prodigy",
    "Project",
    "RAdam",
    "RMSProp",
    "ReduceOnPlateau",
    "Reorder",
    "Route",
    "Rprop",
    "SAM",
    "SGD",
    "SM3",
    "SOAP",
    "Scale",
    "ScaleByAdadelta",
    "ScaleByAdam",
    "ScaleByAdamax",
    "ScaleByAdan",
    "ScaleByAmsgrad",
    "ScaleByBelief",
    "ScaleByEMA",
    "ScaleByFactoredRms",
    "ScaleByLearningRate",
    "ScaleByLion",
    "ScaleByNovograd",
    "ScaleByOptimisticGradient",
    "ScaleByParamBlockNorm",
    "ScaleByParamBlockRms",
    "ScaleByRadam",
    "ScaleByRms",
    "ScaleByRprop",
    "ScaleByRss",
    "ScaleBySM3",
    "ScaleBySchedule",
    "ScaleBySign",
    "ScaleByStddev",
    "ScaleByTrustRatio",
    "ScaleByYogi",
    "ScheduleFree",
    "Scion",
    "Shampoo",
    "ShardState",
    "ShouldSkipUpdateFunction",
    "SignSGD",
    "Signum",
    "SimplifiedAdEMAMix",
    "Sophia",
    "StableAdamW",
    "Step",
    "StochasticRounding",
    "Trace",
    "View",
    "Yogi",
    "ZeroNaNs",
    "compat",
    "control",
    "describe",
    "eval_params",
    "fit",
    "from_optax",
    "load",
    "loss_scale",
    "make_step",
    "metrics",
    "migrate",
    "replace",
    "save",
    "schedules",
    "select",
    "skip_large_updates",
    "skip_not_finite",
    "testing",
    "to_optax",
    "tree",
]
