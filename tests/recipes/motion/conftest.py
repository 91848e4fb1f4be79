from tests.perception.datasets.conftest import cache

__all__ = ["cache"]
