"""Why a loss stopped being finite. The search runs only once it has."""

from collections.abc import Sequence

from torch import Tensor

from klink_fast.training.cases import Feed
from klink_fast.training.recipe import Recipe

# Far beyond any scaled reading.
_HUGE = 1e6


def explain_divergence(
    feed: Feed, batches: Sequence[Tensor], added_only: bool, recipe: Recipe
) -> str:
    """The likeliest cause, as a sentence or two.

    Args:
        feed: the training cases.
        batches: the indices of the cases that the epoch had met by then.
        added_only: whether the task loss was still finite.
        recipe: the run's.
    """
    largest = 0.0
    for index in batches:
        x, y, _ = feed.cut(index)
        assert y is not None
        if len(bad := (~x.isfinite()).nonzero()):
            case, sensor, time = bad[0].tolist()
            return (
                f"Training case {int(index[case])} has {float(x[case, sensor, time])} at sensor "
                f"{sensor}, time {time}; fill or drop it."
            )
        if len(bad := (~y.isfinite()).nonzero()):
            return f"The target of training case {int(index[bad[0, 0]])} is not finite; drop it."
        largest = max(largest, float(x.abs().max()), float(y.abs().max()))
    if largest > _HUGE:
        return f"The training cases hold values as large as {largest:.3g}; scale them."
    if added_only:
        return "The task loss was finite, but not the loss that the model adds; lower its weight."
    return f"The data is finite, so try a rate below {recipe.rate:g}, or clip the gradient."
