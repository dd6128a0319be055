"""`pytest --torch-dap CONDITION`. Without the option nothing more is imported and no hook runs."""

from collections.abc import Generator

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("torch-dap").addoption(
        "--torch-dap",
        action="append",
        metavar="CONDITION",
        help="fail each test in which the condition holds, such as harm or new_nan; may be repeated",
    )


def pytest_configure(config: pytest.Config) -> None:
    conditions = config.getoption("torch_dap")
    if conditions:
        from .conditions import ConditionError, parse

        try:
            for condition in conditions:
                parse(condition)
        except ConditionError as error:
            raise pytest.UsageError(f"--torch-dap: {error}") from None
        config.pluginmanager.register(_GuardEachTest(conditions))


class _GuardEachTest:
    def __init__(self, conditions: list[str]) -> None:
        self._conditions = conditions

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, object, object]:
        from .engine.core import get_engine
        from .guarding import guard

        get_engine().clock.reset()
        with guard(*self._conditions):
            return (yield)
