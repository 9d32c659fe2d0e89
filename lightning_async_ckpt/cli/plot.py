"""`status --plot`: steps against time, with saves and restarts marked."""

import os
from typing import Any

from ..errors import SettingsError, redact
from ..lineage.status import Status

_UNITS = {"days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}
_MOST_RUNS = 24


def draw(runs: list[Status], file: str) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise SettingsError("--plot needs matplotlib: pip install 'lightning-async-ckpt[plot]'.") from None
    runs = [found for found in runs if found.stretches]
    if not runs:
        raise SettingsError("There is nothing to plot, since no job has written a heartbeat here.")
    if len(runs) > _MOST_RUNS:
        raise SettingsError(f"{len(runs)} runs are too many for one plot. Give a folder with at most {_MOST_RUNS}.")
    figure = Figure(figsize=(9, 1 + 3.5 * len(runs)), layout="constrained")
    for found, (axes,) in zip(runs, figure.subplots(len(runs), squeeze=False), strict=True):
        _draw_run(axes, found)
    try:
        figure.savefig(os.path.expanduser(file), dpi=120, format=os.path.splitext(file)[1][1:].lower() or "png")
    except (OSError, ValueError) as error:
        raise SettingsError(f"Cannot write the plot to {file}: {error}. Give a local file such as run.png.") from None


def _draw_run(axes: Any, found: Status) -> None:
    start, kept = found.started or 0.0, found.kept
    length = max(stretch.last_seen for stretch in found.stretches.values()) - start
    unit = next((unit for unit, seconds in _UNITS.items() if length >= 3 * seconds), "seconds")
    for number, stretch in enumerate(found.stretches.values()):

        def placed(points: Any, shift: float = stretch.started - start) -> tuple[list[float], list[int]]:
            return [(shift + point[0]) / _UNITS[unit] for point in points], [point[1] for point in points]

        good, lost = _split([point[:2] for point in stretch.pulse.track], kept.get(stretch.attempt, -1))
        for points, style in (
            (good, {"color": "tab:blue", "label": "steps kept"}),
            (lost, {"color": "tab:red", "linestyle": "--", "label": "steps done twice"}),
            (stretch.pulse.saves, {"color": "tab:green", "linestyle": "", "marker": ".", "zorder": 3, "label": "save"}),
        ):
            if points:
                axes.plot(*placed(points), **style)
        if number:
            axes.axvline((stretch.started - start) / _UNITS[unit], color="gray", linestyle=":", label="restart")
    title = redact(f"{found.folder}\n{found.state} at step {found.step}, goodput {found.goodput:.1%}")
    axes.set_title(title, parse_math=False)
    axes.set(xlabel=f"{unit} since the start", ylabel="step", xlim=(0, None))
    axes.locator_params(axis="y", integer=True)
    handles, labels = axes.get_legend_handles_labels()
    once = dict(zip(labels, handles, strict=True))
    axes.legend(once.values(), once.keys(), loc="upper left")


def _split(track: list[tuple[float, int]], until: int) -> tuple[list[Any], list[Any]]:
    """Into the points up to the step `until`, and those from there on."""
    good, lost = [point for point in track if point[1] <= until], [point for point in track if point[1] > until]
    if not (good and lost):
        return good, lost
    (time, step), (next_time, next_step) = good[-1], lost[0]
    cut = time + (next_time - time) * (until - step) / (next_step - step), until
    return [*good, cut], [cut, *lost]
