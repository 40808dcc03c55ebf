"""A stage: one product, or gate and up with their activation. It is the unit that the MLX backends plan."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx

from ...graph.nodes import Shape
from .packed import PackedMatrix

# From this many choices of an expert in one call, the choices are sorted by expert. mlx-lm has the same threshold.
MIN_SORTED_CHOICES = 64


@dataclass(frozen=True)
class Stage:
    """One matrix, or a gate and an up with their activation. In a routed stage, each is a stack of experts."""

    matrices: tuple[PackedMatrix, ...]
    activation: str | None
    x_dtype: mx.Dtype
    result_dtype: mx.Dtype
    half_dtype: mx.Dtype | None = None  # the 16-bit dtype that is precise enough for the products, if any is
    expert_count: int | None = None

    @property
    def rows(self) -> int:
        """The rows of one expert's matrix, or of the whole matrix if the stage isn't routed."""
        return self.matrices[0].rows // (self.expert_count or 1)

    @property
    def columns(self) -> int:
        return self.matrices[0].columns

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in self.matrices)

    def is_readable(self, precision: mx.Dtype) -> bool:
        """Whether MLX has a product in this dtype that reads every matrix as it is."""
        return all(matrix.is_readable(precision) for matrix in self.matrices)

    def needs_guard(self, precision: mx.Dtype) -> bool:
        """Whether x must be scaled first, because it may be past the range of the dtype that it is multiplied in."""
        return precision == mx.float16 and self.x_dtype != mx.float16


@dataclass(frozen=True, eq=False)
class Staged:
    """The setting of a product's, a block's or some experts' node. It is called like `run`, and can be taken apart."""

    run: Callable[..., Any]  # a planner, or the experts' operation
    stages: Callable[[mx.Dtype], tuple[Stage, ...]]  # in order, for an x of this dtype

    def __call__(self, *arguments: Any) -> Any:
        return self.run(*arguments)


class CallShape(NamedTuple):
    """The shapes of a stage's x and of its result, less their last dimensions.

    They differ only where one row of x goes to several experts.
    """

    x_rows: Shape
    result_rows: Shape

    @classmethod
    def of(cls, *rows: int) -> "CallShape":
        """The shape of a call that has one row of results for each row of x."""
        return cls(rows, rows)

    @property
    def tokens(self) -> int:
        """The number of rows in the result. In a routed stage, each choice of an expert counts as one."""
        return math.prod(self.result_rows)


# A function of x, and of each row's expert if the stage is routed.
StagePlan = Callable[..., mx.array]
StagePlanner = Callable[[Stage, CallShape], StagePlan]
# It makes a plan of one or more stages, each of which it plans with the given planner.
PlanBuilder = Callable[[StagePlanner], StagePlan]
