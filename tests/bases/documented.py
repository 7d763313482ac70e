"""The classes that docs/extending.md defines, executed from the page itself."""

import ast
import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "extending.md"
BLOCKS = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)


def execute_definitions():
    """Run the page's imports and class statements in this module, where pickle finds the classes."""
    statements = ast.parse("\n".join(BLOCKS)).body
    definitions = [node for node in statements if isinstance(node, ast.Import | ast.ImportFrom | ast.ClassDef)]
    exec(compile(ast.Module(definitions), str(PAGE), "exec"), globals())


execute_definitions()
