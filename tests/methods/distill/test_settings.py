import math
import re
from dataclasses import fields, is_dataclass, replace

import pytest

from adaptdet import InputError
from adaptdet.config import compose_run
from adaptdet.methods.distill import Distill
from adaptdet.methods.distill.labelling_settings import LabellingSettings

DEFAULTS = LabellingSettings()
GROUPS = {"method.labelling": DEFAULTS} | {
    f"method.labelling.{name}": group for name, group in vars(DEFAULTS).items() if is_dataclass(group)
}


@pytest.mark.parametrize("change", [{"rounds": 0}, {"keep": "blend"}, {"false_alarms": -1}, {"doubtful": 3}])
def test_invalid_setting_is_named_in_error(change):
    with pytest.raises(InputError, match=next(iter(change))):
        Distill(**change)


@pytest.mark.parametrize("prefix", GROUPS)
def test_labelling_setting_out_of_range_is_named_in_error(prefix):
    for setting in fields(GROUPS[prefix]):
        for value in {int: [-2], float: [-2, math.nan, math.inf], str: ["other"]}.get(setting.type, []):
            with pytest.raises(InputError, match=re.escape(f"{prefix}.{setting.name} must be")):
                replace(GROUPS[prefix], **{setting.name: value})


def test_override_changes_one_labelling_setting():
    labelling = compose_run(["method.labelling.crops.trial_count=3"]).method.labelling
    assert labelling == replace(DEFAULTS, crops=replace(DEFAULTS.crops, trial_count=3))


def test_manual_gives_default_of_every_labelling_setting(request):
    page = (request.config.rootpath / "docs/distill.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `([\w.]+)` \| `?([\w.-]+)`? \|", page.partition("### Labelling rules")[2], re.M)
    expected = {
        f"{prefix}.{name}": f"{value:g}" if isinstance(value, float) else str(value).lower()
        for prefix, group in GROUPS.items()
        for name, value in vars(group).items()
        if not is_dataclass(value)
    }
    assert {f"method.labelling.{key}": default for key, default in rows} == expected
