"""An answer need not look like the solution to earn its points."""

import pytest

from minitp.course.checks import choose
from minitp.course.grader import kernels
from minitp.course.grader.material import solution

OTHERS = {
    "2b shifts its own piece by 0": {"range(1, group.size)": "range(group.size)"},
    "9a multiplies into out, and then stages": {
        "compute.matmul(product.local[rows], x[rows], weight)": (
            "compute.matmul(out[dev.rank, rows], x[rows], weight); "
            "compute.copy(product.local[rows], out[dev.rank, rows])"
        ),
        "dev.main.copy(out[dev.rank], product.local)": "",
    },
    "11a uses CUDA's min, max and a fence": {
        "const u64 tail = bytes - bytes % 16;": (
            "const u64 tail = min(bytes, max(bytes / 16 * 16, 0ull)); __threadfence_system();"
        )
    },
}


@pytest.mark.parametrize("answer", OTHERS)
def test_another_right_answer_earns_every_point(request, grader, answer):
    (exercise,) = choose([answer.split()[0]])
    if exercise.file.endswith(".cu"):
        request.getfixturevalue("compiler")
    source = solution(exercise.file)
    for old, new in OTHERS[answer].items():
        assert old in source, old
        source = source.replace(old, new)
    result = grader.grade_source(exercise, source)
    assert result.score == exercise.points, result.feedback


def test_a_race_behind_a_fence_is_put_down_to_the_check():
    assert "cannot follow" in kernels._advice("a data race.", "__threadfence_system(); store_relaxed(flag, epoch);")
