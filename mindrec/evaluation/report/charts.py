"""The pages' charts, as embedded images."""

import base64
import io
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import DateFormatter, DayLocator
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch.nn.functional import normalize

from mindrec.data.ids import Vocabulary
from mindrec.data.queries import Query
from mindrec.evaluation.assessment import LABELS, MODEL, Assessment
from mindrec.evaluation.outcomes import CHALLENGER, CLICK_RATE, MAIN, VALUE, ABTest
from mindrec.models.recommender import Recommender

INTEREST_COLOURS = (
    "#3b6fd4",
    "#e07b28",
    "#2a9d6f",
    "#b350b8",
    "#d1495b",
    "#8a6d3b",
    "#1ba3b8",
    "#7d8597",
)
MODEL_COLOURS = ("#3b6fd4", "#4a5568", "#8d99ae", "#e0b528", "#2a9d6f", "#cfd5de")
ARM_COLOURS = {MAIN: "#4a5568", CHALLENGER: "#3b6fd4"}
MAPPED_ITEMS = 3000
PLOTTED_METRICS = 8
WIDTH = 10.0  # inches
SMALL_WIDTH = 5.0  # which is still readable on a phone


def learning_curves(curve: pd.DataFrame) -> str:
    """Draw the loss and the validation score by epoch."""
    titles = {"loss": "Training loss", "valid_ndcg": "Validation NDCG@50"}
    shown = [column for column in titles if column in curve]
    figure, panels = _panels(len(shown), 3.0)
    for axes, column in zip(panels, shown, strict=True):
        axes.plot(curve["epoch"], curve[column], color=MODEL_COLOURS[0], marker="o", markersize=3)
        axes.set(title=titles[column], xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _embedded(figure)


def recall_by_group(assessment: Assessment) -> str:
    """Draw recall by the length of the users' histories, and by their targets' popularity."""
    comparison = assessment.comparison
    cut = assessment.cut
    metric = comparison.headline_metric
    # Finished lists are left out: their names are the user's text, and matplotlib reads markup.
    shown = [name for name in comparison.scores if name in LABELS]
    recalls = pd.DataFrame({name: comparison.scores[name][metric].to_numpy() for name in shown})
    rows, ids = pd.factorize(comparison.scores[MODEL].index)
    recalls = recalls.groupby(rows).mean()
    users = Vocabulary(ids)
    targets = pd.concat([test.targets for test in (cut.test, *cut.earlier)], ignore_index=True)
    lengths = pd.Series(users.codes(cut.test.history["user_id"])).value_counts()
    clicks = targets["item_id"].map(cut.train["item_id"].value_counts()).fillna(0)
    popularity = clicks.groupby(users.codes(targets["user_id"])).median()

    figure, panels = _panels(2, 3.4)
    groupings = {"clicks in the history": lengths, "training clicks of the target": popularity}
    for axes, (label, values) in zip(panels, groupings.items(), strict=True):
        _bars_by_quartile(axes, recalls, values.reindex(range(len(users))))
        axes.set(title=f"{metric} by {label}")
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=6, frameon=False)
    return _embedded(figure)


def _bars_by_quartile(axes: Axes, recalls: pd.DataFrame, values: pd.Series) -> None:
    """Draw a bar for each model (a column of `recalls`) in each quartile of the users' `values`."""
    quartiles = np.searchsorted(values.quantile([0.25, 0.5, 0.75]), values)
    means = recalls.groupby(quartiles).mean()
    width = 0.8 / means.shape[1]
    for place, name in enumerate(means):
        centres = np.arange(len(means)) - 0.4 + (place + 0.5) * width
        colour = MODEL_COLOURS[list(LABELS).index(name)]
        axes.bar(centres, means[name], width, color=colour, label=LABELS[name])
    ranges = values.groupby(quartiles).agg(["min", "max"]).to_numpy()
    axes.set_xticks(range(len(ranges)), [f"{low:,.0f} to {high:,.0f}" for low, high in ranges])


def item_map(model: Recommender, user: Any) -> str | None:
    """Draw the most clicked items in two dimensions, with one user's clicks, interests and list.

    Returns None for a catalogue that is too small to project.
    """
    from sklearn.decomposition import PCA  # slow to import, and a server's console draws no map

    engine = model.engine
    interactions = engine.interactions
    table = normalize(engine.table, dim=-1).cpu().numpy()
    mapped = table[np.argsort(-interactions.counts, kind="stable")[:MAPPED_ITEMS]]
    if len(mapped) < 3:
        return None
    project = PCA(2, random_state=0).fit(mapped).transform
    query = Query.of_users(interactions, interactions.users.codes([user]))
    listed = model.recommend([user], k=50)
    vectors, active, _ = engine.interests(query)
    figure, (axes,) = _panels(1, 5.4)

    def draw(points: np.ndarray, **style: Any) -> None:
        x, y = project(points).T
        axes.scatter(x, y, **style)

    draw(mapped, s=7, color="#d5dae3", linewidths=0, label="items")
    recent = table[query.histories[0][-50:]]
    draw(recent, s=24, color="#222b38", marker="x", linewidths=1, label="recent clicks")
    for interest in np.flatnonzero(active[0].cpu()):
        colour = INTEREST_COLOURS[interest % len(INTEREST_COLOURS)]
        retrieved = listed["item_id"][listed["interest"].fillna(-1) == interest]
        if len(retrieved):
            draw(table[interactions.item_codes(retrieved)], s=30, color=colour, linewidths=0)
        # The star is drawn amid the interest's best items. The vector itself points mostly in
        # directions where no item lies, so its own projection would mislead.
        nearest = (engine.table @ vectors[0, interest]).topk(min(10, len(table))).indices
        centre = table[nearest.cpu().numpy()].mean(axis=0, keepdims=True)
        label = f"interest {interest}"
        draw(centre, s=340, marker="*", color=colour, edgecolors="white", zorder=3, label=label)
    axes.set_axis_off()
    figure.legend(loc="outside right center", frameon=False, labelspacing=1.2)
    return _embedded(figure)


def outcomes_by_day(rows: pd.DataFrame) -> str:
    """Draw the number of lists and each metric, from `Outcomes.table` by day and arm."""
    totals = rows.groupby("metric", sort=False)["total"].sum()
    largest = totals.nlargest(PLOTTED_METRICS).index
    metrics = [metric for metric in totals.index if metric in largest]
    figure, (volume, *panels) = _panels(1 + len(metrics), 2.8)
    for arm, of_arm in rows.groupby("arm"):
        style: dict[str, Any] = {"color": ARM_COLOURS[str(arm)], "marker": "o", "markersize": 4}
        days = of_arm.drop_duplicates("day")
        volume.plot(days["day"], days["lists"], label=arm, **style)
        # The arms are drawn a little apart, so that their intervals don't hide each other.
        shift = pd.Timedelta(hours=1 if arm == CHALLENGER else -1)
        for axes, metric in zip(panels, metrics, strict=True):
            points = of_arm[of_arm["metric"] == metric]
            axes.plot(points["day"] + shift, points["mean"], **style)
            axes.vlines(points["day"] + shift, points["low"], points["high"], color=style["color"])

    for axes, title in zip([volume, *panels], ["lists", *metrics], strict=True):
        # Kinds of event are the user's text, in which matplotlib must not read formulas.
        axes.set_title(title[:50], parse_math=False)
        _over_days(axes, rows["day"])
        if title not in ("lists", VALUE):
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return _embedded(figure)


def placements_by_day(rows: pd.DataFrame, figure_name: str, colours: dict[str, str]) -> str:
    """Draw "lists" or a metric for each placement of `colours`, in a small chart with no legend.

    `rows` are those of `Outcomes.table` by placement and day.
    """
    figure, (axes,) = _panels(1, 2.7, SMALL_WIDTH)
    is_metric = figure_name != "lists"
    rows = rows[rows["metric"] == (figure_name if is_metric else CLICK_RATE)]
    for name, colour in colours.items():
        days = rows[rows["placement"] == name]
        heights = days["mean" if is_metric else "lists"]
        axes.plot(days["day"], heights, color=colour, marker="o", markersize=4)
        if is_metric:
            axes.fill_between(days["day"], days["low"], days["high"], color=colour, alpha=0.1, lw=0)
    _over_days(axes, rows["day"])
    if is_metric and figure_name != VALUE:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _embedded(figure)


def _over_days(axes: Axes, days: pd.Series) -> None:
    """Fit the axes to these days, and to heights from 0."""
    first = days.min()
    last = days.max()
    half_a_day = pd.Timedelta(hours=12)
    axes.set(xlim=(first - half_a_day, last + half_a_day), ylim=(min(0, axes.dataLim.y0), None))
    axes.xaxis.set_major_locator(DayLocator(interval=1 + (last - first).days // 6))
    axes.xaxis.set_major_formatter(DateFormatter("%d %b"))


def relative_gains(
    test: ABTest, width: float = WIDTH, label: Callable[[str], str] = str
) -> str | None:
    """Draw each difference as a share of the main arm's mean. Returns None if there is none."""
    rows = [row for row in test.rows if row["difference"] is not None and row[MAIN] > 0]
    if not rows:
        return None
    figure, (axes,) = _panels(1, 1.2 + 0.35 * len(rows), width)
    for place, row in enumerate(rows):
        gain, low, high = (row[name] / row[MAIN] for name in ("difference", "low", "high"))
        axes.plot([low, high], [place, place], color=ARM_COLOURS[CHALLENGER])
        axes.plot(gain, place, marker="o", color=ARM_COLOURS[CHALLENGER])
    axes.axvline(0, color=ARM_COLOURS[MAIN], linewidth=1)
    axes.set_yticks(range(len(rows)), [label(row["metric"])[:50] for row in rows], parse_math=False)
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel="the challenger's gain over the main arm")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    return _embedded(figure)


def _panels(count: int, height: float, width: float = WIDTH) -> tuple[Figure, list[Axes]]:
    """Make a figure with `count` panels, two to a row. `height` is that of a row, in inches."""
    columns = min(count, 2)
    rows = math.ceil(count / columns)
    figure = Figure((width, height * rows), layout="constrained")
    panels = [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_axisbelow(True)
        axes.grid(axis="y", color="#e8ebf0")
    return figure, panels


def _embedded(figure: Figure) -> str:
    """Return the figure as a data URL, so that the page needs no other file."""
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=170)
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
