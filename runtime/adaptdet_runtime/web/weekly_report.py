"""A week of every camera as one HTML file, with no script and no external resource."""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import date, datetime, timedelta
from html import escape
from typing import Any

from adaptdet_runtime.service.supervisor import Service
from adaptdet_runtime.web.checks.manager import CheckManager
from adaptdet_runtime.web.history import DateRange, build_history, summarise_group

MAX_LISTED_OUTAGES = 20
STYLE = """
body { max-width: 900px; margin: 32px auto; padding: 0 16px; color: #1c2322; font: 15px/1.5 system-ui, sans-serif; }
h1 { margin-bottom: 0; } h2 { margin-top: 40px; border-bottom: 2px solid #0f766e; } h3 { margin: 24px 0 4px; }
p, li { color: #4b5553; } div { overflow-x: auto; }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; print-color-adjust: exact; }
th, td { padding: 4px 8px; border-bottom: 1px solid #deded8; text-align: right; white-space: nowrap; }
th:first-child { text-align: left; } tr + tr th { font-weight: 400; }
.grid td, .grid th { padding: 3px 2px; border: 1px solid #fff; font-size: 11px; text-align: center; }
"""


def format_weekly_report(service: Service, checks: CheckManager, week: DateRange) -> str:
    """The HTML for the days of `week`. Every name is escaped."""
    first, *_, last = week.dates
    title = f"People counts, {first.day} {first:%B} to {last.day} {last:%B %Y}"
    sections = []
    for group in service.groups:
        counts = summarise_group(service, group, week)["inside"]
        row = ("Most inside at the end of an hour", *counts, max(filter(None, counts), default=0))
        sections += [_format_text("h2", group.name), _format_table(week, [row])]
    for camera in service.get_statuses():
        sections += _format_camera(service, checks, camera, week)
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>{title}</title><style>{STYLE}</style><h1>{title}</h1>{''.join(sections)}</html>"
    )


def _format_camera(service: Service, checks: CheckManager, camera: str, week: DateRange) -> Iterable[str]:
    history = build_history(service, camera, week)
    previous_start = week.to_timestamp(week.dates[0] - timedelta(days=week.day_count))
    previous_counts: Counter[str] = Counter()
    for row in service.history.read_totals(previous_start, week.start, "day", camera):
        previous_counts[row.name] += row.inward + row.entered
    hours = [round(seconds / 3600, 1) for seconds in history["observed_seconds"]]
    yield _format_text("h2", camera)
    yield _format_table(week, [("Hours watched", *hours, round(sum(hours), 1))])

    for line in history["lines"]:
        name = line["name"]
        yield _format_text("h3", name)
        yield _format_text("p", _format_comparison(line["total"]["in"], "in", previous_counts.get(name)))
        yield _format_table(week, [(key.capitalize(), *line[key], line["total"][key]) for key in ("in", "out")])
        yield _format_hour_grid(service, camera, name, week)
        results = [result for result in checks.read_results(camera) if result["line"] == name]
        if results:
            yield _format_text("p", f"Checked on {results[0]['time'][:10]}. {results[0]['headline']}")
    for zone in history["zones"]:
        labels = {"visits": "Visits", "max_occupancy": "Most at once", "mean_dwell": "Average stay, seconds"}
        yield _format_text("h3", zone["name"])
        yield _format_text(
            "p", _format_comparison(zone["total"]["visits"], "visits", previous_counts.get(zone["name"]))
        )
        yield _format_table(week, [(label, *zone[key], zone["total"][key]) for key, label in labels.items()])

    longest = sorted(history["outages"], key=lambda outage: -outage["seconds"])[:MAX_LISTED_OUTAGES]
    if longest:
        yield _format_text("h3", f"When the camera was away ({len(history['outages'])} in all)")
    for outage in sorted(longest, key=lambda outage: outage["start"]):
        start = datetime.fromisoformat(outage["start"])
        yield _format_text("p", f"{start:%A %H:%M}, for {timedelta(seconds=outage['seconds'])}")


def _format_comparison(count: int, unit: str, previous_count: int | None) -> str:
    comparison = "" if previous_count is None else f" The week before: {previous_count:,}."
    return f"This week: {count:,} {unit}.{comparison}"


def _format_text(tag: str, text: str) -> str:
    return f"<{tag}>{escape(text)}</{tag}>"


def _format_table(week: DateRange, rows: Iterable[Sequence[Any]]) -> str:
    """Each row holds a label, a value per day, and the week's value."""
    header = "".join(f"<th>{day:%a} {day.day}</th>" for day in week.dates)
    body = ""
    for label, *values in rows:
        cells = "".join(f"<td>{'–' if value is None else f'{round(value, 1):,}'}</td>" for value in values)
        body += f"<tr>{_format_text('th', label)}{cells}</tr>"
    return f"<div><table><tr><th></th>{header}<th>Week</th></tr>{body}</table></div>"


def _format_hour_grid(service: Service, camera: str, name: str, week: DateRange) -> str:
    """Crossings inward by day and hour, shaded by their number."""
    counts: Counter[tuple[date, int]] = Counter()
    for row in service.history.read_totals(week.start, week.end, "hour", camera, name):
        start = datetime.fromtimestamp(row.start_time, week.timezone)
        counts[start.date(), start.hour] += row.inward
    peak = max(counts.values(), default=0) or 1
    rows = "".join(f"<th>{hour:02}</th>" for hour in range(24))
    for day in week.dates:
        rows += f"</tr><tr><th>{day:%a}</th>"
        for hour in range(24):
            count = counts[day, hour]
            rows += f'<td style="background: rgb(20 160 145 / {0.04 + 0.66 * count / peak:.2f})">{count or ""}</td>'
    return f'<p>In, by hour:</p><div><table class="grid"><tr><th></th>{rows}</tr></table></div>'
