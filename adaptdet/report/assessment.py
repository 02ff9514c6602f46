"""The verdict with which a report opens. It presents a number as accuracy only if labels produced it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from adaptdet.evaluation import Evaluation
from adaptdet.methods.base import Adaptation
from adaptdet.methods.distill.result import DistillAdaptation

MIN_CLEAR_CHANGE = 1.0  # Percentage points
MIN_TEACHER_BOXES = 5  # In held-out key frames. With fewer, agreement is measured against the pseudo-labels.
MIN_GOOD_AGREEMENT = 0.85
AGREEMENT_CAVEAT = "That is agreement, not accuracy: a mistake that both make is not counted."


@dataclass(frozen=True)
class Assessment:
    """A headline with a few sentences of detail."""

    tone: Literal["better", "worse", "neutral"]
    headline: str
    detail: str


def assess_run(
    adaptation: Adaptation, evaluations: Mapping[str, Evaluation], unseen: bool, latency_ms: float | None = None
) -> Assessment:
    """State what the run's measurements support.

    Args:
        adaptation: the method's result.
        evaluations: by result name. Empty without labels.
        unseen: whether the evaluated frames are disjoint from the training frames.
        latency_ms: the saved model's time per frame.
    """
    if not adaptation.adapted:
        return Assessment("neutral", "Nothing was adapted", "The saved model is the starting detector, unchanged.")
    agreement = assess_agreement(adaptation)
    speed = ""
    if latency_ms:
        speed = (
            f" It takes {latency_ms:.1f} ms a frame on one core of this machine, or "
            f"{1000 / latency_ms:,.0f} frames a second."
        )
    if {"generic", "adapted"} <= evaluations.keys():
        accuracy = _assess_accuracy(evaluations, unseen, uses_precision=isinstance(adaptation, DistillAdaptation))
        if not agreement:
            return replace(accuracy, detail=accuracy.detail + speed)
        detail = f"{accuracy.detail} {agreement.detail}{speed}"
        if agreement.tone == "worse":
            return replace(agreement, detail=f"{accuracy.headline}. {detail}")
        return replace(accuracy, detail=detail)
    if agreement:
        detail = f"{agreement.detail}{speed} To estimate its accuracy, answer the questions below."
        return replace(agreement, detail=detail)
    detail = (
        "With no labels, this method cannot measure its gain. Check below that the newly found boxes are "
        f"people, and that no person is among those no longer found. Pass --labels to get figures.{speed}"
    )
    return Assessment("neutral", "Adapted, but not measured", detail)


def assess_agreement(adaptation: Adaptation) -> Assessment | None:
    """Assess how well a distilled network agrees with its teacher on held-out frames. None for any other result."""
    validation = adaptation.distillation.validation if isinstance(adaptation, DistillAdaptation) else None
    if validation is None:
        return None
    if validation.found_by_student is not None and validation.teacher_people >= MIN_TEACHER_BOXES:
        agreement = validation.found_by_student
        headline = f"The network finds {agreement:.0%} of the people that its teacher finds"
        detail = (
            f"In the key frames that it was not trained on, the network reports "
            f"{agreement:.0%} of the teacher's {validation.teacher_people:,} people. {AGREEMENT_CAVEAT}"
        )
    elif validation.people:
        agreement = validation.student_f1
        headline = f"The network agrees {agreement:.0%} with its teacher's tracks"
        detail = (
            f"In {validation.frames} frames that it was not trained on, the network's F1 against the "
            f"{validation.people:,} pseudo-labels is {agreement:.0%}. {AGREEMENT_CAVEAT}"
        )
    else:
        return Assessment(
            "neutral", "The network could not be checked", "Nobody was in the frames held out from training."
        )
    if validation.is_teacher_better:
        return Assessment("worse", "The teacher is still clearly better than the network", detail)
    if adaptation.facts.get("replaced") is False:
        return Assessment("neutral", "The update did not help, so the earlier model was kept", detail)
    return Assessment("better" if agreement >= MIN_GOOD_AGREEMENT else "neutral", headline, detail)


def _assess_accuracy(evaluations: Mapping[str, Evaluation], unseen: bool, uses_precision: bool) -> Assessment:
    """Compare "adapted" with "generic" by average precision if `uses_precision`, and otherwise by miss rate."""
    metric = "average_precision" if uses_precision else "miss_rate"
    title = metric.replace("_", " ")
    values = {name: getattr(evaluation, metric) for name, evaluation in evaluations.items()}
    frames = "frames that adaptation never saw" if unseen else "frames that it adapted on, without their labels"
    detail = (
        f"The figure is the {'' if uses_precision else 'log-average '}{title} by your labels, frame by frame, "
        f"on {frames}. {'Higher' if uses_precision else 'Lower'} is better."
    )
    if "tracks" in values:
        detail += f" With tracking, which also uses later frames, it is {values['tracks']:.1f}%."
    increase = values["adapted"] - values["generic"]
    interval = f"from {values['generic']:.1f}% to {values['adapted']:.1f}%"
    if abs(increase) < MIN_CLEAR_CHANGE:
        return Assessment("neutral", f"No clear change: the {title} went {interval}", detail)
    change = f"the {title} {'rose' if increase > 0 else 'fell'} {interval}"
    if (increase > 0) == uses_precision:
        return Assessment("better", f"Adaptation helped: {change}", detail)
    summary = "The network scores below its teacher" if uses_precision else "Adaptation did harm"
    return Assessment("worse", f"{summary}: {change}", detail)
