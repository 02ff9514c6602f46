"""From detections to tracks: frame selection, links, the min-cost flow, track refinement and scene estimation."""
