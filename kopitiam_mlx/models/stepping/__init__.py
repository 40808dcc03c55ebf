"""Advancing many sequences through a model, on any backend. This is how our own code runs one."""

from typing import Any

from .base import Stepper
from .in_caches import CacheStepper
from .in_program import ProgramStepper


def stepper_for(model: Any) -> Stepper[Any]:
    lowered = model.runner.program(model)
    return ProgramStepper(lowered, model.runner.short_range) if lowered else CacheStepper(model)
