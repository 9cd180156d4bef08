"""Run this to draw the tutorial's pictures, from what its own code computes."""

import re
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from torch import Tensor

HERE = Path(__file__).parent
TARGET_COLOUR, MODEL_COLOUR = "#b9c0c9", "#c8372d"


def run_tutorial() -> dict[str, Any]:
    text, variables = (HERE.parent / "tutorial.md").read_text(), {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, variables)
    return variables


def plans(variables: dict[str, Any]) -> Figure:
    """Each plan, with ``b`` above it and ``a`` on its left."""
    bins, a, b, solution = (variables[name] for name in ("bins", "a", "b", "blurred"))
    figure = Figure((10, 3.4), layout="constrained")
    columns = zip(variables["regs"], solution.plan, solution.n_iter, strict=True)
    for axes, (reg, plan, n_iter) in zip(figure.subplots(1, 4), columns, strict=True):
        axes.imshow(plan, cmap="Reds", extent=(0, 1, 1, 0))
        axes.fill_between(bins, -0.2 * b / b.max(), color=TARGET_COLOUR)
        axes.fill_betweenx(bins, -0.2 * a / b.max(), color=TARGET_COLOUR)
        axes.text(-0.17, 0.9, "a")
        axes.text(0.95, -0.1, "b")
        axes.set(xlim=(-0.22, 1), ylim=(1, -0.22), title=f"reg = {reg:.4g}\n{n_iter} iterations")
        axes.set_axis_off()
    return figure


def clouds(target: Tensor, titled: dict[str, Tensor]) -> Figure:
    """Each cloud in red, over the target in grey."""
    figure = Figure((2.5 * len(titled), 2.8), layout="constrained")
    panels = figure.subplots(1, len(titled), sharex=True, sharey=True)
    for axes, (title, points) in zip(panels, titled.items(), strict=True):
        axes.scatter(*target.T, s=22, color=TARGET_COLOUR, linewidths=0)
        axes.scatter(*points.T, s=5, color=MODEL_COLOUR, linewidths=0)
        axes.set(title=title, aspect="equal")
        axes.set_axis_off()
    return figure


def draw(variables: dict[str, Any], folder: Path) -> None:
    steps = {f"step {step}": points for step, points in variables["snapshots"].items()}
    figures = {
        "reg": plans(variables),
        "losses": clouds(variables["square"], variables["fitted"]),
        "training": clouds(variables["flower"](4000), steps),
    }
    for name, figure in figures.items():
        figure.savefig(folder / f"{name}.png", dpi=90)


if __name__ == "__main__":
    draw(run_tutorial(), HERE)
