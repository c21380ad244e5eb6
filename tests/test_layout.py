import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]
# A module may import only what stands before it.
LAYERS = [
    "errors", "limits", "system", "config", "data", "io", "nn", "metrics", "retrieval", "fitted", "storage",
    "training", "explanations",
    "ranker", "recommender", "evaluation", "serving", "cli", "train", "__init__", "__main__",
]  # fmt: skip


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield node.module.split(".")
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def test_imports_point_one_way():
    for path in (ROOT / "mindrec").rglob("*.py"):
        layer = LAYERS.index(path.relative_to(ROOT / "mindrec").parts[0].removesuffix(".py"))
        assert all(LAYERS.index(name[1]) <= layer for name in imports(path) if name[0] == "mindrec"), path
    assert all(name[0] != "mindrec" for path in (ROOT / "capsnet_core").rglob("*.py") for name in imports(path))


def test_help_imports_nothing_heavy(python):
    code = (
        "import sys, contextlib, mindrec.cli, capsnet_core.mnist.__main__\n"
        "with contextlib.suppress(SystemExit): mindrec.cli.main(['train', '--help'])\n"
        "print({'faiss', 'matplotlib', 'fastapi', 'starlette', 'uvicorn', 'onnx'} & set(sys.modules))"
    )
    assert python(code).endswith("set()\n")
