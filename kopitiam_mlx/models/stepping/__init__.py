"""Advancing many sequences through a model, on any backend. This is how our own code runs one."""

from typing import Any

import mlx.core as mx

from ...errors import InputError
from .base import Stepper
from .in_caches import CacheStepper
from .in_program import ProgramStepper
from .paired import PairedStepper


def stepper_for(model: Any, helper: Any = None) -> Stepper[Any]:
    """`helper` is a model that drafts for it."""
    if helper is not None:
        main, small = stepper_for(model), stepper_for(helper)
        if main.is_lazy != small.is_lazy:
            raise InputError("a draft model must be on the same backend as its model")
        return PairedStepper(main, small)
    mx.eval(model.state)  # Another thread can't use an array that is still to be computed.
    lowered = model.runner.program(model)
    return ProgramStepper(model, lowered) if lowered else CacheStepper(model)
