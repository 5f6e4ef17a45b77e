"""Share a made-up football team's points among its players, by their exact Shapley values."""

import torch
from matplotlib.figure import Figure

import gpuxai

PLAYERS = ["keeper", "left back", "right back", "playmaker", "winger", "striker", "substitute"]


def points(playing):
    """The points that each line-up earns in a season. `playing` is boolean, `[line-ups, players]`."""
    keeper, left_back, right_back, playmaker, winger, striker, _substitute = playing.T
    defence = 10 * keeper + 18 * (keeper & (left_back | right_back))  # one back is enough
    attack = 8 * striker + 3 * winger + 12 * (playmaker & striker) + 9 * (playmaker & winger & striker)
    return (defence + attack).float()


def shapley():
    """A budget that covers every line-up makes the values exact."""
    return gpuxai.explain_game(points, len(PLAYERS), budget=2 ** len(PLAYERS), feature_names=PLAYERS)


def shares(explanation):
    """Two simpler ways to judge each player, and Shapley's."""
    alone = torch.eye(len(PLAYERS), dtype=torch.bool)
    return {
        "Points won alone": points(alone),
        "Points lost when absent": explanation.prediction - points(~alone),
        "Shapley value": explanation.values[0],
    }


def draw(explanation, path):
    figure = Figure((10, 3.2), layout="constrained")
    figure.suptitle(f"Who earns the team's {explanation.prediction[0]:.0f} points?", fontweight="bold")
    panels = figure.subplots(1, 3, sharex=True, sharey=True)
    for axes, (name, values) in zip(panels, shares(explanation).items(), strict=True):
        bars = axes.barh(PLAYERS, values.tolist(), color="#c43c3c" if name == "Shapley value" else "0.65")
        axes.bar_label(bars, [f"{abs(value):.0f}" for value in values], padding=3)
        axes.set_title(f"{name}: {values.sum():.0f} in all", fontsize=11, loc="left")
        axes.tick_params(length=0, labelbottom=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    panels[0].margins(x=0.2)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    explanation = shapley()
    print(explanation)
    for name, values in shares(explanation).items():
        print(f"{name} adds up to {values.sum():.0f} of the team's {explanation.prediction[0]:.0f} points.")
    draw(explanation, "team-shapley.png")
