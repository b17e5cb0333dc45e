from unittest.mock import patch

from keepwarm.runtime.draft_plan import plan_drafting


def as_on_a_gpu():
    """A hybrid that is loaded under this undoes the lookup's guesses in place."""
    return patch(
        "keepwarm.runtime.loading.plan_drafting", lambda *both, uses_gpu: plan_drafting(*both, uses_gpu=True)
    )
