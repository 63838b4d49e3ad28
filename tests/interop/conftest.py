from tests.model.conftest import checkpoint

__all__ = ["checkpoint"]
