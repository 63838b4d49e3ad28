import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_every_row_of_the_table_of_what_works_names_a_test():
    table = (ROOT / "docs" / "own-model.md").read_text().split("| With | Result | Test |")[1].split("\n\n")[0]
    named = [re.search(r"`(\w+)` \|$", row)[1] for row in table.splitlines()[2:]]
    defined = {
        name for path in ROOT.glob("tests/*/test_*.py") for name in re.findall(r"def (test_\w+)", path.read_text())
    }
    assert named
    assert set(named) - defined == set()
