"""The README's picture of the end-to-end table."""

from .measure import OURS


def chart(rows, path):
    from matplotlib.figure import Figure

    rows = rows[::-1]
    names = [row["name"] for row in rows]
    colors = ["#d9480f" if name.startswith(OURS) else "#adb5bd" for name in names]
    picture = Figure(figsize=(9, 2.6), layout="constrained")
    for axes, side in zip(
        picture.subplots(1, 2, sharey=True), ("collector", "learner"), strict=True
    ):
        shares = [row["values"][f"{side} keeps (%)"] for row in rows]
        axes.barh(names, 100, color="#f1f3f5")
        bars = axes.barh(names, shares, color=colors)
        axes.bar_label(bars, [f"{share:.0f}%" for share in shares], padding=3)
        axes.set(title=f"The {side} keeps", xticks=[], xlim=(0, 110))
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0)
    picture.supxlabel("of its speed with no buffer, on 1,024 lanes of CartPole", size="medium")
    picture.savefig(path, dpi=110)
