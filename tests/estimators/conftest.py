import pytest

from tests.estimators.support import KINDS, easy, tiny


@pytest.fixture(scope="session", params=KINDS, ids=lambda kind: kind.__name__)
def kind(request):
    return request.param


@pytest.fixture(scope="session")
def model(kind):
    """Fitted on `easy(kind)`, long enough to have learned it. Tests must not change it."""
    return tiny(kind, epochs=25, learning_rate=1e-2).fit(*easy(kind))
