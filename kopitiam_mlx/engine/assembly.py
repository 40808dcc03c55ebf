"""Putting a decode loop together for a loaded model."""

import warnings
from typing import NamedTuple

from ..errors import InputError
from ..models.drafters.traced import TracedDrafter
from ..models.interface import Model
from ..models.running.layer_runner import LayerRunner
from ..models.running.runtime import runner_for
from ..runner.cache_types import CacheType
from ..runner.interface import Runner
from .budget import Budget
from .disk.cache import DiskCache
from .disk.folder import CacheFolder
from .disk.identity import identity_of
from .drafting.drafter import Drafter, Intake
from .drafting.kinds import drafter_for
from .loop import DecodeLoop
from .metrics import Metrics
from .sampling import on_host
from .scheduler import Scheduler
from .sequence import SequenceFactory
from .shared_memory import MemoryShare
from .sharing_scheduler import SharingScheduler


class LoopSettings(NamedTuple):
    """The arguments of `Engine` that shape its loop. Sizes are in bytes."""

    parallel: int
    memory: int | None = None
    cache_memory: int | None = None
    speculate: bool = True
    cache_folder: CacheFolder | None = None
    cache_type: CacheType = CacheType.F16
    share: MemoryShare | None = None


def decode_loop_for(
    model: Model, draft_model: Model | None, settings: LoopSettings, metrics: Metrics | None = None
) -> DecodeLoop:
    """A loop that is ready for jobs. `draft_model` is a smaller model, a draft layer or a trained drafter."""
    runner = runner_for(model, cache_type=settings.cache_type)
    cache_type = runner.cache_layout.cache_type  # A model that can't be lowered keeps its own dtype, and has said so.
    drafter = None if draft_model is None else _drafter(draft_model, model, runner)
    if drafter and drafter.target_layers:
        runner = runner_for(model, drafter.target_layers, cache_type)
    runner.warm_up(with_hidden=drafter is not None and drafter.intake in (Intake.FINAL_STATES, Intake.LAST_STATE))
    if drafter:
        drafter.warm_up()
    if not runner.is_async:
        on_host.prepared()

    sequences = SequenceFactory(runner, drafter)
    footprints = [
        each.runtime.footprint.with_cache_type(cache_type) for each in (model, draft_model) if each is not None
    ]
    budget = Budget(footprints, sequences, model.description.context, settings.memory, settings.cache_memory)
    disk = _disk_cache(settings.cache_folder, sequences, model, draft_model) if settings.cache_folder else None
    scheduler: Scheduler
    if settings.share:
        scheduler = SharingScheduler(sequences, budget, settings.parallel, disk, settings.share)
    else:
        scheduler = Scheduler(sequences, budget, settings.parallel, disk)
    return DecodeLoop(scheduler, settings.speculate, metrics, projector=model.runtime.projector)


def _disk_cache(
    folder: CacheFolder, sequences: SequenceFactory, model: Model, draft_model: Model | None
) -> DiskCache | None:
    if not _is_as_in_its_file(model, sequences.runner):
        message = "The prefix cache isn't kept on disk for a model that has been changed, or that can't be lowered."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None
    identity = identity_of(model, sequences.runner.cache_layout)
    drafter = sequences.drafter
    drafter_identity = None
    has_cache = drafter and drafter.runner.cache_layout.kv_shapes
    if drafter and has_cache and draft_model is not None and _is_as_in_its_file(draft_model, drafter.runner):
        drafter_identity = identity_of(draft_model, drafter.runner.cache_layout)
        if drafter.intake is not Intake.NOTHING:  # What it holds was made from the model's hidden states.
            drafter_identity += identity
    return DiskCache(folder, identity, drafter_identity)


def _is_as_in_its_file(model: Model, runner: Runner) -> bool:
    """Whether its file says all that it computes, and it runs on a backend's own caches."""
    return model.runtime.version(model) == 0 and not isinstance(runner, LayerRunner)


def _drafter(draft_model: Model, target: Model, targets_runner: Runner) -> Drafter | None:
    """It is None where one of the two can't be lowered and the other needs that. The one that can't has said so."""
    if draft_model.runtime.backend.is_lazy != target.runtime.backend.is_lazy:
        raise InputError("a draft model must be on the same backend as its model")
    if isinstance(draft_model, TracedDrafter) and isinstance(targets_runner, LayerRunner):
        return None
    drafter = drafter_for(draft_model, target, targets_runner.cache_layout.cache_type)
    return drafter if drafter.runner.is_async == targets_runner.is_async else None
