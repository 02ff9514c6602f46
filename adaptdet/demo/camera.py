"""A level camera above flat ground. A ground position is (metres right of the axis, metres of depth)."""

from dataclasses import dataclass

ADULT_HEIGHT = 1.72  # Metres
FOCAL_LENGTH = 900.0  # Pixels


@dataclass(frozen=True)
class PinholeCamera:
    """A pinhole camera above flat ground."""

    width: int  # Of the whole panorama
    height: int
    nearest: float  # Metres to the nearest and farthest walkers
    farthest: float
    horizon: float  # Row
    elevation: float  # Metres

    @classmethod
    def from_height_range(cls, width: int, height: int, min_height: float, max_height: float) -> "PinholeCamera":
        """Create the camera that shows adults from `min_height` pixels near the top to `max_height` at the bottom."""
        far_row = max(0.38 * height, 1.25 * min_height)
        near_row = 0.96 * height
        elevation = (near_row - far_row) / (max_height - min_height) * ADULT_HEIGHT
        nearest, farthest = (FOCAL_LENGTH * ADULT_HEIGHT / pixels for pixels in (max_height, min_height))
        return cls(width, height, nearest, farthest, far_row - elevation * min_height / ADULT_HEIGHT, elevation)

    def get_scale(self, depth: float) -> float:
        """Return the pixels per metre at this depth."""
        return FOCAL_LENGTH / depth

    def project(self, lateral: float, depth: float) -> tuple[float, float]:
        """Return the x and y, in pixels, of a ground position."""
        return self.width / 2 + lateral * self.get_scale(depth), self.horizon + self.elevation * self.get_scale(depth)

    def get_half_width(self, depth: float) -> float:
        """Return the metres from the axis to the edge of the image, at this depth."""
        return self.width / 2 / self.get_scale(depth)
