import pytest


@pytest.fixture(autouse=True)
def _as_a_user_runs_it(usual_promotion):
    pass
