"""Tests that no text for users contains a command that destroys work.

The tests search every string in the source, so they also cover advice that no scenario produces.
"""

import ast
import re

import pytest

from tests.support.tiers import ROOT

SOURCE = ROOT / "operator/lease_reaper"
CHART = ROOT / "charts/ray-lease-reaper"
HARMFUL = re.compile(
    r"""
    kubectl\b[^\n`]*\b(delete|drain|exec|scale|replace|rollout)\b
    | \bray\ (stop|down|drain-node|job\ (stop|delete))\b
    | \bserve[ .](shutdown|delete)\b
    | \bray\.(kill|cancel)\b | remove_placement_group
    | \b(kill\ (-\w+|\d|PID|\{)|pkill|killall)
    # Python on a command line can do anything, and fails where Ray is not installed.
    | \bpython3?\ -c\b
    """,
    re.VERBOSE,
)


def strings_in(source):
    """Yield every string except the docstrings. An f-string keeps the braces of its fields."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.JoinedStr):
            yield ast.unparse(node)
        elif isinstance(node, ast.Constant) and node not in docstrings:
            yield str(node.value)


def test_no_string_of_the_product_is_a_harmful_command():
    # The demo runs such commands itself, on a cluster of its own.
    files = [each for each in SOURCE.rglob("*.py") if each.parent.name != "demo"]
    assert SOURCE / "kinds/forgotten_actor.py" in files
    found = [(x.name, text) for x in files for text in strings_in(x.read_text())]
    assert [(name, text) for name, text in found if HARMFUL.search(text)] == []


@pytest.mark.parametrize(
    "path",
    [
        *(ROOT / "docs" / name for name in ("runbook.md", "gpus.md", "gpus.svg", "monitoring.md")),
        *(CHART / "files/alerts.yaml", CHART / "files/dashboard.json"),
        CHART / "templates/NOTES.txt",
    ],
    ids=lambda path: path.name,
)
def test_no_page_for_the_person_on_call_has_a_harmful_command(path):
    assert HARMFUL.search(path.read_text().replace("&#160;", " ")) is None


@pytest.mark.parametrize(
    "source",
    [
        'cure = f"ray.kill(ray.get_actor({name}))"',
        'cure = f"kill {pid}  # on node {node}"',
        'cure = f"kubectl -n {namespace} delete pod {pod}"',
        'cure = f"ray drain-node --node-id {node} " "--reason preemption"',
        'cure = "ray.util.remove_placement_group(group)"',
        'cure = "python -c " + code',
    ],
)
def test_the_search_finds_each_sort_of_harmful_command(source):
    assert any(map(HARMFUL.search, strings_in(source)))
