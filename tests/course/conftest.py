from contextlib import closing

import pytest

from minitp.course.grader.grader import Grader


@pytest.fixture(scope="package")
def grader():
    with closing(Grader(time_limit=120)) as grader:
        yield grader
