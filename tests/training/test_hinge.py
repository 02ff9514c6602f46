import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from adaptdet.training.hinge import CvxpyLayer, HingeProblem, ProjectedGradient


def make_problem(count, width, eta, seed=0):
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randn(count, width, generator=generator, dtype=torch.float64) + 0.5
    weights = eta * torch.rand(count, generator=generator, dtype=torch.float64)
    weights[1::5] = 0
    return HingeProblem(rows, torch.randn(count, generator=generator, dtype=torch.float64) + 0.5, weights)


@settings(max_examples=15)
@given(st.integers(1, 60), st.sampled_from([1, 8, 100]), st.sampled_from([0.001, 0.1, 3]), st.integers(0, 99))
def test_solvers_agree(count, width, eta, seed):
    problem = make_problem(count, width, eta, seed)
    torch.testing.assert_close(
        ProjectedGradient(gap=1e-9).solve(problem), CvxpyLayer().solve(problem), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("gap", [0.1, 1e-3])
def test_duality_gap_bounds_error(gap, device):
    problem = make_problem(4000, 20, 0.01)
    optimum = problem.compute_objective(ProjectedGradient(gap=1e-7).solve(problem))
    float32_problem = HingeProblem(
        *(column.float().to(device) for column in (problem.rows, problem.targets, problem.weights))
    )
    solution = ProjectedGradient(gap=gap).solve(float32_problem)
    assert solution.device.type == device.type
    assert optimum * (1 - 1e-6) <= float32_problem.compute_objective(solution) <= optimum / (1 - gap)


@pytest.mark.parametrize("solver", [ProjectedGradient(), CvxpyLayer()])
def test_zero_weights_give_zero_solution(solver):
    assert solver.solve(make_problem(5, 3, eta=0)).tolist() == [0, 0, 0]


def test_exact_solver_is_differentiable_in_eta():
    problem = make_problem(12, 4, 1)

    def sum_solution(eta):
        return (
            CvxpyLayer(tolerance=1e-11).solve(HingeProblem(problem.rows, problem.targets, eta * problem.weights)).sum()
        )

    eta = torch.tensor(0.05, dtype=torch.float64, requires_grad=True)
    (slope,) = torch.autograd.grad(sum_solution(eta), eta)
    assert slope.abs() > 0.1
    assert float(slope) == pytest.approx(float(sum_solution(0.0501) - sum_solution(0.0499)) / 0.0002, rel=0.02)
