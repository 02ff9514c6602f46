"""Muon (Jordan et al., 2024) for the convolution filters, and Adam for the other parameters."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim.adam import adam

from adaptdet.detectors.net.network import StudentNetwork
from adaptdet.parallel import ParallelMap

MOMENTUM = 0.9
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # Of the quintic iteration
NEWTON_SCHULZ_STEPS = 4


def orthogonalise_matrices(matrices: Tensor) -> Tensor:
    """Approximate U Vᵀ for each of (B, M, N) matrices U S Vᵀ. Rows and columns of zeros have no effect on the others.

    `torch.optim.Muon` does this in bfloat16, which many CPUs only emulate.
    """
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices


class MuonWithAdam:
    """Updates a network in place. All its state is in tensors on the network's device, so a CUDA graph can hold it.

    Args:
        network: the network to train.
        weight_decay: of the filters that Muon updates.
    """

    def __init__(self, network: StudentNetwork, weight_decay: float) -> None:
        self.parameters: list[Tensor] = list(network.parameters())
        self._weight_decay = weight_decay
        filters = [weight for weight in self.parameters if weight.ndim == 4 and weight is not network.head.weight]
        self._momenta = {weight: torch.zeros_like(weight) for weight in filters}
        # A GPU is limited by launches, so it pads all filters into one batch. A CPU is limited by arithmetic.
        self._filter_groups = [[weight] for weight in filters] if network.device.type == "cpu" else [filters]
        self._adam_parameters = [weight for weight in self.parameters if weight not in self._momenta]
        self._first_moments = [torch.zeros_like(weight) for weight in self._adam_parameters]
        self._second_moments = [torch.zeros_like(weight) for weight in self._adam_parameters]
        self._step_counts = [weight.new_zeros(()) for weight in self._adam_parameters]

    def apply_gradients(self, gradients: Sequence[Tensor], learning_rate: Tensor, parallel_map: ParallelMap) -> None:
        """Take one step.

        Args:
            gradients: one for each of `parameters`.
            learning_rate: a scalar on the network's device, which on a GPU must be float32.
            parallel_map: runs the updates of the groups of filters.
        """
        # The fused kernel needs each gradient to have the strides of its parameter.
        by_parameter = {
            weight: gradient if gradient.stride() == weight.stride() else torch.empty_like(weight).copy_(gradient)
            for weight, gradient in zip(self.parameters, gradients, strict=True)
        }
        parallel_map(lambda filters: self._update_filters(filters, by_parameter, learning_rate), self._filter_groups)
        adam(
            self._adam_parameters,
            [by_parameter[weight] for weight in self._adam_parameters],
            self._first_moments,
            self._second_moments,
            [],
            self._step_counts,
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.99,
            lr=learning_rate,
            weight_decay=0,
            eps=1e-8,
            maximize=False,
        )

    def _update_filters(self, filters: list[Tensor], gradients: dict[Tensor, Tensor], learning_rate: Tensor) -> None:
        matrices = []
        for weight in filters:
            momentum = self._momenta[weight].lerp_(gradients[weight], 1 - MOMENTUM)
            matrices.append(_as_matrix(gradients[weight].lerp(momentum, MOMENTUM)))  # Nesterov momentum
        decay = 1 - learning_rate * self._weight_decay
        step_size = 0.2 * learning_rate
        for weight, update in zip(filters, orthogonalise_matrices(_stack_padded(matrices)), strict=True):
            matrix = _as_matrix(weight)
            # Scaled to the size of Adam's steps, so that one learning rate serves both.
            scale = step_size * matrix.shape[1] ** 0.5
            matrix.mul_(decay).addcmul_(update[: len(matrix), : matrix.shape[1]], scale, value=-1)


def _as_matrix(weight: Tensor) -> Tensor:
    """View a channels-last (outputs, inputs, height, width) filter as a matrix with one row for each output."""
    return weight.permute(0, 2, 3, 1).view(len(weight), -1)


def _stack_padded(matrices: list[Tensor]) -> Tensor:
    """Stack matrices of different shapes, padded with zeros. A single matrix is not copied."""
    if len(matrices) == 1:
        return matrices[0][None]
    row_count = max(matrix.shape[0] for matrix in matrices)
    column_count = max(matrix.shape[1] for matrix in matrices)
    padded = [F.pad(matrix, (0, column_count - matrix.shape[1], 0, row_count - len(matrix))) for matrix in matrices]
    return torch.stack(padded)
