"""The tree stays a map that a newcomer can read."""

import ast
from collections import Counter, defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ("src/moray", "actors", "kernels")
MOST_FILES = 16


def files(*folders):
    """`rglob` does not follow the links in src/moray, so each file comes once."""
    found = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.is_file()]
    return [path.relative_to(ROOT) for path in found if "__pycache__" not in path.parts]


def test_no_source_folder_holds_too_many_files():
    counts = Counter(str(path.parent) for path in files(*PACKAGE, "csrc", "deploy", "helm"))
    assert counts["src/moray/moe"] and counts["csrc/moe"]
    assert {folder: count for folder, count in counts.items() if count > MOST_FILES} == {}


def test_a_class_name_has_one_meaning():
    places = defaultdict(list)
    for path in files(*PACKAGE):
        if path.suffix == ".py":
            for node in ast.walk(ast.parse((ROOT / path).read_text())):
                if isinstance(node, ast.ClassDef):
                    places[node.name.lstrip("_")].append(f"{path}:{node.lineno}")
    assert "MorayError" in places
    assert {name: found for name, found in places.items() if len(found) > 1} == {}
