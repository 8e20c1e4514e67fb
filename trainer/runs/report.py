"""One HTML page that compares runs. It works offline, and imports nothing that a config names."""

import contextlib
import dataclasses
import html
import itertools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import plotly.colors
import plotly.graph_objects as go
import plotly.offline
import yaml

from trainer.config import dumping
from trainer.core.errors import ConfigError, Damaged
from trainer.core.files import output_file
from trainer.runs.sweeping import MARKER
from trainer.runs.workdir import Workdir
from trainer.writers import jsonl
from trainer.writers.display import format_value
from trainer.writers.jsonl import Row

_MARKS = {"resume": "dot", "rollback": "dash"}
_NOT_DRAWN = ("step", "split", "examples", "examples_per_sec")
_STYLE = """
body { font: 14px system-ui, sans-serif; margin: 24px; color: #1c2330; background: #fff }
table { border-collapse: collapse; margin-bottom: 12px }
th, td { padding: 4px 12px; border-bottom: 1px solid #dde1e8; text-align: left }
th, td { overflow-wrap: break-word; max-width: 40em }
i { display: inline-block; width: 10px; height: 10px; margin-right: 6px }
#charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(420px, 100%), 1fr)) }
#charts > div { height: 300px; min-width: 0 }
"""
_SCRIPT = """
const figures = JSON.parse(document.getElementById("figures").textContent);
const charts = document.getElementById("charts");
const places = figures.map(() => charts.appendChild(document.createElement("div")));
figures.forEach((figure, i) => Plotly.newPlot(
    places[i], figure.data, figure.layout, {responsive: true, displaylogo: false,
    modeBarButtons: [["zoom2d", "pan2d", "resetScale2d"]]}));
"""


@dataclasses.dataclass(frozen=True)
class _Run:
    name: str
    color: str
    rows: list[Row]
    events: list[Row]
    settings: dict[str, Any]


def write_report(paths: Sequence[str], out: Path) -> None:
    """Writes the page for these workdirs. A sweep's folder stands for all its points."""
    if out.is_dir() or (out.exists() and out.suffix not in (".html", ".htm")):
        raise ConfigError(f"--out {out} exists and is not an HTML file. Choose another name.")
    runs = _read_runs(paths)
    # No text of a user's can end the script element once `<` is escaped.
    figures = json.dumps([json.loads(f.to_json()) for f in _figures(runs)]).replace("<", "\\u003c")
    page = f"""<!doctype html>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{html.escape(runs[0].name if len(runs) == 1 else f"{len(runs)} runs")}</title>
<style>{_STYLE}</style>
<h2>Runs</h2>
{_results_table(runs)}
<h2>Curves</h2>
<p>Dotted lines mark resumes, and dashed lines the steps that a rollback returned to.</p>
<div id="charts"></div>
{_params_table(runs)}
<script type="application/json" id="figures">{figures}</script>
<script>{plotly.offline.get_plotlyjs()}</script>
<script>{_SCRIPT}</script>
"""
    with output_file(out.absolute()) as file:
        file.write_bytes(page.encode(errors="replace"))


def _read_runs(paths: Sequence[str]) -> list[_Run]:
    folders: list[Any] = []
    for path in paths:
        points = sorted(file.parent for file in Path(path).glob("*/run.json"))
        folders += points if points and Path(path, MARKER).exists() else [path]
    workdirs = list({w.path: w for w in map(Workdir.existing, folders)}.values())
    root = os.path.commonpath([workdir.path.parent for workdir in workdirs])
    colors = itertools.cycle(plotly.colors.qualitative.D3 + plotly.colors.qualitative.Dark24)
    return [
        _Run(
            str(workdir.path.relative_to(root)),
            color,
            [row for row in jsonl.read(workdir.metrics_file) if {"step", "split"} <= set(row)],
            jsonl.read(workdir.events_file),
            dict(dumping.flat_items(_settings(workdir))),
        )
        for workdir, color in zip(workdirs, colors, strict=False)
    ]


def _settings(workdir: Workdir) -> dict[str, Any]:
    """Returns the resolved config of the newest checkpoint, or before there is one, the file's."""
    for step in reversed(workdir.store.steps()):
        with contextlib.suppress(Damaged):
            return workdir.store.open(step).manifest.run["settings"]
    with contextlib.suppress(OSError, yaml.YAMLError):
        return yaml.safe_load(workdir.config_file.read_bytes()) or {}
    return {}


def _figures(runs: list[_Run]) -> list[go.Figure]:
    series = dict.fromkeys(
        (row["split"], name)
        for run in runs
        for row in run.rows
        for name in row
        if name not in _NOT_DRAWN
    )
    figures = []
    for split, name in sorted(
        series, key=lambda s: (s[1] != "loss", s[0] == "train" and s[1] != "loss")
    ):
        figure = go.Figure()
        for run in runs:
            rows = [row for row in run.rows if row["split"] == split and name in row]
            # Plotly reads some tags in its texts, and turns entities back into characters.
            figure.add_scatter(
                x=[row["step"] for row in rows],
                y=[row[name] for row in rows],
                name=html.escape(run.name, quote=False),
                mode="lines+markers" if len(rows) < 50 else "lines",
                line={"color": run.color, "width": 1.5},
                marker={"size": 4},
            )
        if name == "skipped_steps" and not any(any(trace.y) for trace in figure.data):
            continue
        figure.update_layout(
            title={
                "text": html.escape(f"{split} {name}", quote=False),
                "x": 0.02,
                "font": {"size": 14},
            },
            template="none",
            shapes=[shape for run in runs for shape in _marks(run)],
            showlegend=False,
            hoverlabel={"namelength": -1},
            margin={"l": 60, "r": 16, "t": 40, "b": 44},
            xaxis={"title": {"text": "step"}, "zeroline": False},
            yaxis={"exponentformat": "e", "zeroline": False},
        )
        figures.append(figure)
    return figures


def _marks(run: _Run) -> list[dict[str, Any]]:
    marks = {
        (e["event"], e.get("to_step", e.get("step")))
        for e in run.events
        if e.get("event") in _MARKS
    }
    return [
        {
            "type": "line",
            "x0": step,
            "x1": step,
            "yref": "paper",
            "y0": 0,
            "y1": 1,
            "line": {"color": run.color, "width": 1, "dash": _MARKS[kind]},
            "label": {
                "text": kind,
                "textposition": "end",
                "font": {"size": 10, "color": run.color},
            },
        }
        for kind, step in sorted(marks, key=str)
    ]


def _results_table(runs: list[_Run]) -> str:
    results = []
    for run in runs:
        last = {row["split"]: row for row in run.rows}
        values = {"step": max((row["step"] for row in run.rows), default=0)}
        for split, row in last.items():
            names = ["loss"] if split == "train" else [n for n in row if n not in _NOT_DRAWN]
            values |= {f"{split} {name}": format_value(row[name]) for name in names if name in row}
        kinds = [event.get("event") for event in run.events]
        results.append(values | {f"{kind}s": kinds.count(kind) for kind in _MARKS})
    columns = list(dict.fromkeys(name for result in results for name in result))
    body = [
        [_label(run), *(html.escape(str(result.get(name, "-"))) for name in columns)]
        for run, result in zip(runs, results, strict=True)
    ]
    return _table(["run", *map(html.escape, columns)], body)


def _params_table(runs: list[_Run]) -> str:
    if len(runs) == 1:
        return ""
    body = []
    for path in dict.fromkeys(path for run in runs for path in run.settings):
        cells = [dumping.to_text(run.settings.get(path, "-")) for run in runs]
        if len({"null" if cell == "-" else cell for cell in cells}) > 1:
            body.append([html.escape(text) for text in (path, *cells)])
    table = _table(["param", *map(_label, runs)], body) if body else "<p>None.</p>"
    return f"<h2>Params that differ</h2>\n{table}"


def _label(run: _Run) -> str:
    return f'<i style="background: {run.color}"></i>{html.escape(run.name)}'


def _table(header: list[str], body: list[list[str]]) -> str:
    """Joins cells that are HTML already."""
    rows = [("th", header), *(("td", row) for row in body)]
    lines = [
        "<tr>" + "".join(f"<{tag}>{cell}</{tag}>" for cell in row) + "</tr>" for tag, row in rows
    ]
    return "<table>\n" + "\n".join(lines) + "\n</table>"
