"""The ONNX graph of the `frame` layout: resizing, the network, NMS and the excluded region, from a frame to boxes."""

import numpy as np
import onnx

from adaptdet.detectors.net.detector import Net
from adaptdet.detectors.net.graph import assemble_model, build_network_nodes, parse_nodes
from adaptdet.scene.region import Region
from adaptdet_runtime.detection.model import (
    ALIGNMENT,
    MAX_CANDIDATES,
    MAX_VOTE_IOU,
    MIN_VOTER_FRACTION,
    PADDING,
    SOFT_NMS_SIGMA,
    align_side,
)

# Only the cast takes uint8, since TensorRT allows it nowhere else.
TO_PLANES = """
    values = Cast <to = 1> (image)
    batch = Unsqueeze (values, first)
    level0 = Transpose <perm = [0, 3, 1, 2]> (batch)
"""
# `resize_image`, after its halvings
PREPROCESSING = """
    resized = Resize <mode = "linear"> ({halved}, , , input_size)
    padded = Pad (resized, padding, grey)
    images = Mul (padded, per_level)
"""
# `Decoding.postprocess`
POSTPROCESSING = """
    transposed = Transpose <perm = [0, 2, 1]> (output0)
    cell_rows = Squeeze (transposed, first)
    cell_centres_and_sizes, cell_scores = Split <axis = 1> (cell_rows, box_and_score)
    unclipped = MatMul (cell_centres_and_sizes, to_corners)
    non_negative = Relu (unclipped)
    clipped_boxes = Min (non_negative, frame_limits)
    clipped_sides = MatMul (clipped_boxes, to_sides)
    longer_side = ReduceMax (clipped_sides, second)
    shorter_side = ReduceMin (clipped_sides, second)
    clipped_heights = Gather <axis = 1> (clipped_sides, second)
    is_above_floor = GreaterOrEqual (cell_scores, floor)
    is_large = GreaterOrEqual (longer_side, min_size)
    is_short = LessOrEqual (clipped_heights, max_height)
    is_in_frame = Greater (shorter_side, float_zero)
    is_above_minima = And (is_above_floor, is_large)
    is_short_and_in_frame = And (is_short, is_in_frame)
    valid_column = And (is_above_minima, is_short_and_in_frame)
    is_valid = Squeeze (valid_column, second)
    candidates = Compress <axis = 0> (clipped_boxes, is_valid)
    score_column = Compress <axis = 0> (cell_scores, is_valid)
    score_row = Transpose (score_column)
    batch_of_boxes = Unsqueeze (candidates, first)
    batch_of_scores = Unsqueeze (score_row, first)
    selected = NonMaxSuppression (batch_of_boxes, batch_of_scores, max_boxes, max_iou)
    kept = Gather <axis = 1> (selected, box_index)
    kept_boxes = Gather (candidates, kept)
    kept_column = Gather (score_column, kept)
    kept_scores = Squeeze (kept_column, second)
    kept_pairs = Unsqueeze (kept_boxes, second)
    kept_low, kept_high = Split <axis = 2, num_outputs = 2> (kept_pairs)
    low, high = Split <axis = 2, num_outputs = 2> (batch_of_boxes)
    inner_low = Max (kept_low, low)
    inner_high = Min (kept_high, high)
    inner = Sub (inner_high, inner_low)
    inner_sides = Relu (inner)
    kept_sides = Sub (kept_high, kept_low)
    other_sides = Sub (high, low)
    intersections = ReduceProd <keepdims = 0> (inner_sides, third)
    kept_area = ReduceProd <keepdims = 0> (kept_sides, third)
    other_area = ReduceProd <keepdims = 0> (other_sides, third)
    both_areas = Add (kept_area, other_area)
    unions = Sub (both_areas, intersections)
    overlaps = Div (intersections, unions)
    is_overlapping = Greater (overlaps, vote_iou)
    min_voter_scores = Mul (kept_column, voter_fraction)
    is_confident = GreaterOrEqual (score_row, min_voter_scores)
    is_voter = And (is_overlapping, is_confident)
    squared = Mul (score_row, score_row)
    votes = Where (is_voter, squared, float_zero)
    total = ReduceSum (votes, second)
    vote_weights = Div (votes, total)
    voted = MatMul (vote_weights, candidates)
    among_kept = Gather <axis = 1> (overlaps, kept)
    excess_iou = Sub (among_kept, soft_iou)
    with_better = Trilu <upper = 0> (excess_iou, below_diagonal)
    max_excess_iou = ReduceMax <keepdims = 0> (with_better, second)
    squared_excess_iou = Mul (max_excess_iou, max_excess_iou)
    exponent = Mul (squared_excess_iou, decay_rate)
    decay = Exp (exponent)
    decayed_scores = Mul (kept_scores, decay)
    is_retained = GreaterOrEqual (decayed_scores, floor)
    remaining_boxes = Compress <axis = 0> (voted, is_retained)
    remaining_scores = Compress <axis = 0> (decayed_scores, is_retained)
    remaining = Shape (remaining_scores)
    {scores}, order = TopK (remaining_scores, remaining)
    {boxes} = Gather (remaining_boxes, order)
"""
# `Region.covers`
REGION_FILTER = """
    corner_list = MatMul (all_boxes, to_region)
    normalised_corners = Sub (corner_list, float_one)
    region_corners = Reshape (normalised_corners, corner_grid)
    sampled = GridSample <align_corners = 1> (region_sums, region_corners)
    corner_sums = Squeeze (sampled, first_two)
    inside = MatMul (corner_sums, corner_signs)
    box_sides = MatMul (all_boxes, to_half_fractions)
    half_area = ReduceProd <keepdims = 0> (box_sides, side_axis)
    outside = LessOrEqual (inside, half_area)
    boxes = Compress <axis = 0> (all_boxes, outside)
    scores = Compress <axis = 0> (all_scores, outside)
"""
TO_SIDES = np.array([[-1.0, 0], [0, -1], [1, 0], [0, 1]])


def build_frame_graph(net: Net, width: int, height: int, output_names: list[str]) -> onnx.ModelProto:
    """Build the graph from a (height, width, 3) uint8 `image` to boxes and scores, under the two `output_names`."""
    decoding = net.make_frame_decoding(width, height)
    input_width, input_height = decoding.compute_input_size(width, height)
    scale = decoding.compute_scale(width, height)
    text = TO_PLANES
    level = 0
    while width >> level >= 2 * input_width and height >> level >= 2 * input_height:
        text += f" level{level + 1} = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (level{level})"
        level += 1
    nodes, constants = build_network_nodes(net.network, (align_side(input_width), align_side(input_height)))
    to_corners = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])
    constants |= {
        "first": [0],
        "second": [1],
        "third": [2],
        "box_index": 2,
        "float_zero": 0.0,
        "to_sides": TO_SIDES,
        "input_size": [1, 3, input_height, input_width],
        "padding": [0] * 6 + [-input_height % ALIGNMENT, -input_width % ALIGNMENT],
        "grey": float(PADDING),
        "per_level": 1 / 255,
        "frame_limits": [float(width), height] * 2,
        "to_corners": to_corners * ([width / input_width, height / input_height] * 2),
        "floor": float(decoding.floor),
        "min_size": decoding.min_size / scale,
        "max_height": (decoding.max_height or 1e9) / scale,
        "max_boxes": [MAX_CANDIDATES],
        "max_iou": [float(decoding.max_iou)],
        "below_diagonal": -1,
        "vote_iou": min(decoding.vote_iou, MAX_VOTE_IOU),
        "soft_iou": float(decoding.soft_iou),
        "decay_rate": -1 / SOFT_NMS_SIGMA**2,
        "voter_fraction": MIN_VOTER_FRACTION,
    }
    boxes_name, scores_name = output_names
    preprocessing = parse_nodes(text + PREPROCESSING.format(halved=f"level{level}"))
    postprocessing = parse_nodes(POSTPROCESSING.format(boxes=boxes_name, scores=scores_name))
    signature = f"(uint8[{height}, {width}, 3] image) => (float[people, 4] {boxes_name}, float[people] {scores_name})"
    return assemble_model(preprocessing + nodes + postprocessing, constants, signature)


def append_region_filter(model: onnx.ModelProto, region: Region, width: int, height: int) -> None:
    """Replace the outputs `all_boxes` and `all_scores` of `model` with the `boxes` and `scores` outside `region`."""
    constants = {
        "float_one": 1.0,
        "corner_grid": [1, -1, 4, 2],
        "first_two": [0, 1],
        "side_axis": [1],
        "to_region": np.eye(4)[:, [0, 1, 2, 1, 0, 3, 2, 3]] * 2 / ([width, height] * 4),
        "region_sums": region.sums[None, None],
        "corner_signs": [1.0, -1, -1, 1],
        "to_half_fractions": TO_SIDES / (2 * width, height),
    }
    signature = "() => (float[outside, 4] boxes, float[outside] scores)"
    region_filter = assemble_model(parse_nodes(REGION_FILTER), constants, signature).graph
    model.graph.node.extend(region_filter.node)
    model.graph.initializer.extend(region_filter.initializer)
    del model.graph.output[:]
    model.graph.output.extend(region_filter.output)
