"""The convex step of the latent SVM, and the ridge regression of the box predictor."""

import torch
from torch import Tensor

from adaptdet.detectors.dpm.model import BIAS_OCTAVES, Component
from adaptdet.training.dpm.latent import LatentPositives
from adaptdet.training.dpm.layout import INITIAL_DEFORMATION
from adaptdet.training.hinge import HingeProblem, ProjectedGradient

SOLVER = ProjectedGradient(gap=0.04)
# Scaling a feature by s regularises its weight by 1 / s².
BIAS_SCALE = 3.0
DEFORMATION_SCALE = 0.1
MIN_QUADRATIC_DEFORMATION = 0.004
BOX_RIDGE_PENALTY = 0.002


def fit_weights(
    component: Component,
    positives: Tensor,
    negatives: Tensor,
    class_costs: tuple[float, float],
    root_prior: Tensor,
    duals: Tensor,
) -> Tensor:
    """Solve the SVM, and set the weights of `component` in place.

    Args:
        component: the model to train.
        positives: (N, D) features.
        negatives: (M, D) features.
        class_costs: the SVM's C for positives and for negatives.
        root_prior: the root is regularised toward this, so that it remains a detector and can prune the part search.
        duals: (N + M,) the dual variables to start from.

    Returns:
        (N + M,) the dual variables of the solution.
    """
    filter_size = component.stack_filters().numel()
    bias_index = positives.shape[1] - BIAS_OCTAVES
    prior = torch.zeros_like(component.to_vector()[:bias_index])
    prior[: root_prior.numel()] = root_prior.flatten()
    prior[filter_size:] = prior.new_tensor(INITIAL_DEFORMATION).repeat(2 * len(component.parts))
    scales = torch.ones_like(prior)
    scales[filter_size:] = DEFORMATION_SCALE

    design_matrix = prior.new_empty(len(positives) + len(negatives), bias_index + 1)
    features = design_matrix[:, :bias_index]
    features[: len(positives)] = positives[:, :bias_index]
    features[len(positives) :] = negatives[:, :bias_index]
    feature_mean = features.mean(0)  # HOG is non-negative, and its mean would dominate the problem's curvature.
    features -= feature_mean
    prior_scores = features @ prior
    features[:, filter_size:] *= DEFORMATION_SCALE
    design_matrix[:, bias_index] = BIAS_SCALE
    is_positive = torch.arange(len(features), device=features.device) < len(positives)
    signs = torch.where(is_positive, 1.0, -1.0)
    design_matrix *= signs[:, None]
    problem = HingeProblem(design_matrix, 1 - signs * prior_scores, 2 * torch.where(is_positive, *class_costs))
    solution, duals = SOLVER.solve_from(problem, duals)

    weights = prior + scales * solution[:bias_index]
    weights[filter_size::2].clamp_(min=MIN_QUADRATIC_DEFORMATION)
    bias = BIAS_SCALE * solution[bias_index] - weights @ feature_mean
    component.set_vector(torch.cat([weights, bias.expand(BIAS_OCTAVES)]))
    return duals


def fit_box_predictor(component: Component, positives: LatentPositives) -> None:
    """Fit `component.regression` in place for each side: from the parts' positions to the person's corners."""
    for side in positives.sides.unique().tolist():
        inputs = positives.regression_inputs[positives.sides == side, :-1]
        targets = positives.regression_targets[positives.sides == side]
        input_mean = inputs.mean(0)
        centred_inputs = inputs - input_mean
        ridge = BOX_RIDGE_PENALTY * len(inputs) * torch.eye(len(input_mean), device=inputs.device)
        slopes = torch.linalg.solve(centred_inputs.T @ centred_inputs + ridge, centred_inputs.T @ targets)
        component.regression[side] = torch.cat([slopes, (targets.mean(0) - input_mean @ slopes)[None]]).T
