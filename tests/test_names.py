import ast
from collections import Counter

from tests.support.programs import ROOT


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_text("utf-8")) for path in (ROOT / "toolsched").rglob("*.py"))
    classes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    names = Counter(each.name.lstrip("_") for each in classes)
    assert [name for name, times in names.items() if times > 1] == []
