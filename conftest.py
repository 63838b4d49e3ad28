"""nbval's settings, so that a plain `pytest --nbval notebooks/NAME.ipynb` is the strict check, from any folder."""

from pathlib import Path


def pytest_configure(config):
    option = config.option
    option.nbval_sanitize_with = option.nbval_sanitize_with or str(Path(__file__).parent / "notebooks" / "nbval.cfg")
    option.nbval_current_env = not option.nbval_kernel_name
    option.nbval_cell_timeout = min(option.nbval_cell_timeout, 600)
