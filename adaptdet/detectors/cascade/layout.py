"""The geometry of a cascade's window."""

from dataclasses import asdict, dataclass, field, fields
from functools import lru_cache

import torch
from torch import Tensor

from adaptdet.boxes import PERSON_ASPECT
from adaptdet.features.channels import ChannelSettings
from adaptdet.features.crops import Window
from adaptdet.transfer import upload


@dataclass(frozen=True)
class Layout:
    """`rows` by `columns` cells, with a person in the middle."""

    rows: int = 32
    columns: int = 16
    person_height: float = 50.0  # In pixels.
    person_aspect: float = PERSON_ASPECT
    recipe: ChannelSettings = field(default_factory=ChannelSettings)

    @property
    def is_valid(self) -> bool:
        sizes = self.rows, self.columns, self.person_height, self.recipe.cell
        return (
            min(sizes) >= 1
            and self.person_aspect > 0
            and 1 <= self.recipe.granule_sizes <= 4
            and 0 <= self.recipe.contrast_radius <= 64
        )

    @property
    def granules(self) -> int:
        return self.recipe.planes * self.rows * self.columns

    @property
    def grey(self) -> int:
        """The index of a granule that is always mid-grey."""
        return self.granules - 1

    @property
    def window(self) -> Window:
        """The pixels that the granules depend on, which extend a little beyond them."""
        cell = self.recipe.cell
        margin = 2 * self.recipe.reach
        return Window((self.rows + margin) * cell, (self.columns + margin) * cell, self.person_height)

    def get_granule_index(self, plane: Tensor, row: Tensor, column: Tensor) -> Tensor:
        """Return the index of a granule in a flattened window."""
        return (plane * self.rows + row) * self.columns + column

    @lru_cache(maxsize=256)  # noqa: B019
    def compute_offsets(self, height: int, width: int, device: torch.device) -> Tensor:
        """Return each granule's offset from the window's corner, in flattened planes of this size."""
        plane, row, column = map(torch.arange, (self.recipe.planes, self.rows, self.columns))
        return upload(((plane[:, None, None] * height + row[:, None]) * width + column).flatten(), device)

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the layout as a model file stores it."""
        values = asdict(self)
        values |= values.pop("recipe")
        return {f"layout.{name}": torch.tensor(value, dtype=torch.float64) for name, value in values.items()}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "Layout":
        """The inverse of `to_tensors`."""

        def read_fields(dataclass_type: type) -> dict:
            scalars = [item for item in fields(dataclass_type) if item.name != "recipe"]
            return {item.name: type(item.default)(tensors[f"layout.{item.name}"]) for item in scalars}  # type: ignore[misc]

        return cls(**read_fields(cls), recipe=ChannelSettings(**read_fields(ChannelSettings)))
