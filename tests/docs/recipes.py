"""The snippets in docs/recipes.md, by title."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "recipes.md"
RECIPES = {
    section.partition("\n")[0]: re.findall(r"^```python\n(.*?)^```", section, re.S | re.M)
    for section in PAGE.read_text("utf-8").split("\n## ")
}
(IMPORTS,) = RECIPES.pop("# Recipes")


def run(title, snippets=1):
    """Runs a recipe's first snippets, and returns the names that they define."""
    names = {}
    exec("\n".join([IMPORTS, *RECIPES[title][:snippets]]), names)
    return names
