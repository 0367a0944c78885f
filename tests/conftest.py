import pytest

pytest.register_assert_rewrite("tests.support")


@pytest.fixture
def ray():
    from tests.support.local_ray import ray_cluster

    with ray_cluster() as scenario:
        yield scenario
