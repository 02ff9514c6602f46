"""The settings of structural adaptation."""

from dataclasses import dataclass, field

from adaptdet.mining.network import FlowCosts
from adaptdet.scene.priors import PriorWeights
from adaptdet.training.hinge import ProjectedGradient, Solver
from adaptdet_runtime.errors import InputError, check_numbers

MINING_MODES = ("joint", "tracks", "scores")


@dataclass(frozen=True)
class StructuralSettings:
    """The settings from `filter_eta` to `use_priors` control the departures from the paper."""

    eta: float = 0.1
    outer_loops: int = 3  # T1
    inner_loops: int = 8  # T2
    tolerance: float = 0.002  # The inner loop stops once the objective falls by less than this fraction...
    settled: float = 0.03  # ...and the outer one once the mined set grows or shrinks by less than this.
    mining: str = "joint"  # Or "tracks" (mine once, then adapt), or "scores" (no tracks).
    costs: FlowCosts = field(default_factory=FlowCosts)
    max_frames: int | None = 220  # Scanned in each outer loop.
    learn_transform: bool = True
    filter_eta: float = 0.01  # eta for the filters' own update; 0 leaves them alone.
    negative_weight: float = 1.0  # Of all negatives together, against all mined boxes; 0 uses none.
    negative_margin: float = -1.3  # The score below which a negative costs nothing.
    fixed_scale: bool = True  # Let adaptation reorder the detections, but not shift or stretch their scores.
    floor: float = -1.5  # The adapted detector's. Without the clutter, most boxes that score this low are people.
    use_priors: bool = True
    priors: PriorWeights = field(default_factory=PriorWeights)
    solver: Solver = field(default_factory=ProjectedGradient)

    def __post_init__(self) -> None:
        check_numbers(self, ("negative_margin", "floor"), "method.")
        if self.mining not in MINING_MODES:
            raise InputError(f"method.mining must be one of {', '.join(MINING_MODES)}, but is {self.mining!r}.")
        if self.inner_loops < 1 or (self.max_frames is not None and self.max_frames < 2):
            raise InputError("method.inner_loops must be at least 1, and method.max_frames at least 2.")
        self.solver.check_installed()
