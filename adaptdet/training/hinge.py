"""The quadratic programme behind Eq. 11 and the latent SVM:

minimise over x:   |x|² + Σ_i weights_i · max(0, targets_i − rows_i · x)
"""

import importlib.util
import logging
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from adaptdet_runtime.errors import InputError, check_range

STEPS_BETWEEN_CHECKS = 25
WORKING_SET = 3000  # New rows admitted at a time.

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class HingeProblem:
    """The data of the programme above."""

    rows: Tensor  # (N, D)
    targets: Tensor  # (N,)
    weights: Tensor  # (N,) 0 leaves a row out.

    def compute_objective(self, x: Tensor) -> float:
        """Return the objective at the (D,) point `x`."""
        losses = self.weights * (self.targets - self.rows @ x).relu()
        return float(x.double().square().sum() + losses.double().sum())


@dataclass(frozen=True)
class Solver(ABC):
    """A way to solve a `HingeProblem`. Its fields are its settings, which Hydra sets as `solver.NAME=VALUE`."""

    name: ClassVar[str]

    def check_installed(self) -> None:  # noqa: B027
        """Raise `InputError`, before any work, if this system lacks the solver."""

    @abstractmethod
    def solve(self, problem: HingeProblem) -> Tensor:
        """Return the (D,) minimiser, on the problem's device."""


@dataclass(frozen=True)
class ProjectedGradient(Solver):
    """Accelerated projected gradient on the dual, whose constraints are the box 0 ≤ α ≤ weights.

    The dual is α · targets − |x|², with x = rowsᵀα / 2. Most rows end at a bound, so each round works only on those
    that are between bounds or violate optimality, and the duality gap over all rows decides when to stop.
    """

    name = "projected_gradient"
    gap: float = 1e-3  # Relative to the objective.
    max_rounds: int = 200

    def __post_init__(self) -> None:
        check_range("solver.gap", self.gap, 0, above=True)
        check_range("solver.max_rounds", self.max_rounds, 1)

    def solve(self, problem: HingeProblem) -> Tensor:
        return self.solve_from(problem, torch.zeros_like(problem.weights))[0]

    @torch.no_grad()
    def solve_from(self, problem: HingeProblem, duals: Tensor) -> tuple[Tensor, Tensor]:
        """Return the minimiser and its duals, starting from the (N,) `duals` of a similar problem."""
        duals = duals.minimum(problem.weights)
        x = duals @ problem.rows / 2
        for _ in range(self.max_rounds):
            residuals = problem.targets - problem.rows @ x
            gaps = _compute_gaps(residuals, duals, problem.weights)
            max_gap = self.gap * float(x.square().sum() + problem.weights @ residuals.relu())
            if gaps.sum() <= max_gap:
                return x, duals
            is_active = (duals > 0) & (duals < problem.weights)
            # Rows at a bound join by how much they violate optimality, along with those that nearly do.
            violations = torch.where(duals > 0, -residuals, residuals)
            violations = violations.masked_fill(is_active | (problem.weights == 0), -math.inf)
            violations, rows = violations.topk(min(WORKING_SET, len(violations)))
            is_active[rows] |= violations > -0.1 * violations[0].clamp(min=0.5)
            rows = is_active.nonzero()[:, 0]
            matrix = problem.rows[rows]
            target_gap = max(max_gap / 2, float(gaps[rows].sum()) / 30)
            improved = _run_fista(matrix, residuals[rows], duals[rows], problem.weights[rows], target_gap)
            x = x + (improved - duals[rows]) @ matrix / 2
            duals[rows] = improved
        logger.warning("The solver stopped after %d rounds, short of a duality gap of %g.", self.max_rounds, self.gap)
        return x, duals


def _compute_gaps(residuals: Tensor, duals: Tensor, weights: Tensor) -> Tensor:
    """Return each row's term of the duality gap."""
    return weights * residuals.relu() - duals * residuals


def _run_fista(rows: Tensor, residuals: Tensor, start: Tensor, weights: Tensor, target_gap: float) -> Tensor:
    """Run FISTA with restarts on some of the duals. `residuals` is the dual's gradient at `start`."""
    gram = rows @ rows.T / 2 if len(rows) < 2 * rows.shape[1] else None

    def apply_hessian(change: Tensor) -> Tensor:
        return rows @ (change @ rows) / 2 if gram is None else gram @ change

    eigenvector = torch.linspace(1, 2, len(rows), device=rows.device, dtype=rows.dtype).mul(1e3).sin()
    for _ in range(12):
        eigenvector = apply_hessian(eigenvector / eigenvector.norm().clamp(min=1e-30))
    step = 1 / (1.2 * eigenvector.norm().clamp(min=1e-12))

    duals = lookahead = start
    momentum = torch.ones_like(step)
    for _ in range(40):
        for _ in range(STEPS_BETWEEN_CHECKS):
            updated = (lookahead + step * (residuals - apply_hessian(lookahead - start))).clamp(min=0).minimum(weights)
            change = updated - duals
            momentum = torch.where((updated - lookahead) @ change < 0, 1, momentum + 1)
            lookahead = updated + (momentum - 1) / (momentum + 2) * change
            duals = updated
        if _compute_gaps(residuals - apply_hessian(duals - start), duals, weights).sum() <= target_gap:
            break
    return duals


@dataclass(frozen=True)
class CvxpyLayer(Solver):
    """The exact solution by cvxpylayers, differentiable in the problem's targets and weights (so in η too)."""

    name = "cvxpylayers"
    tolerance: float = 1e-8

    def __post_init__(self) -> None:
        check_range("solver.tolerance", self.tolerance, 0, 1, above=True)

    def check_installed(self) -> None:
        """It has wheels only for x86 Linux and for Apple silicon."""
        if not importlib.util.find_spec("cvxpylayers"):
            raise InputError("This solver needs a C++ compiler on this system, and then: pip install cvxpylayers")

    def solve(self, problem: HingeProblem) -> Tensor:
        import cvxpy
        from cvxpylayers.torch import CvxpyLayer as Layer

        active = (problem.weights > 0).nonzero()[:, 0]
        if not len(active):
            return problem.rows.new_zeros(problem.rows.shape[1])
        # x lies in the span of the rows, so an orthonormal basis of that span loses nothing. The rows enter as
        # constants: as a Parameter they would take memory cubic in their size.
        left, values, basis = torch.linalg.svd(problem.rows[active].detach().double().cpu(), full_matrices=False)
        x = cvxpy.Variable(len(values))
        slack = cvxpy.Variable(len(active), nonneg=True)
        targets = cvxpy.Parameter(len(active))
        weights = cvxpy.Parameter(len(active), nonneg=True)
        objective = cvxpy.Minimize(cvxpy.sum_squares(x) + weights @ slack)
        programme = cvxpy.Problem(objective, [slack >= targets - (left * values).numpy() @ x])
        layer = Layer(programme, parameters=[targets, weights], variables=[x], solver="DIFFCP")
        inputs = (column[active].double().cpu() for column in (problem.targets, problem.weights))
        (solution,) = layer(*inputs, solver_args={"eps": self.tolerance, "max_iters": 100_000})
        return (solution @ basis).to(problem.rows)
