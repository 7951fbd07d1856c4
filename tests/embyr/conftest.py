import pytest

import forge

CROWDED = {"world.births": 3}


@pytest.fixture(scope="session")
def surveyed(unbroken):
    return forge.survey(unbroken, ticks=60, worlds=3, settings=CROWDED)
