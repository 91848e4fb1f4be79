from tests.perception.datasets.waymo.conftest import cache

__all__ = ["cache"]
