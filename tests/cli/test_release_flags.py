"""`release` refuses flags that name no single holder, before it connects to anything."""

import pytest

from tests.cli.test_bad_input import refusal


@pytest.mark.parametrize(
    "flags",
    [[], ["--actor", ""], ["--actor", "a", "--group", "b"], ["--actor", "a", "--actor", "b"]],
    ids=str,
)
def test_release_takes_exactly_one_holder(flags):
    assert "exactly one --actor or --group" in refusal("release", "--yes", *flags)


def test_release_with_no_cluster_says_how_to_name_one():
    line = refusal("release", "--actor", "a", "--yes")
    assert "Nothing was ended. Neither --address nor RAY_ADDRESS" in line
