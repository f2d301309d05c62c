import pytest

from prmbook.utils.hashes import hash_source_code

SOURCE = '''"""Module docstring."""


class Counter:
    """Class docstring."""

    def increment(self, value):
        """Method docstring."""
        return value + 1  # comment

    async def get_name(self):
        """Coroutine docstring."""
        return "counter"
'''


def hash_text(directory, text):
    path = directory / "module.py"
    path.write_text(text, encoding="utf-8")
    return hash_source_code([path])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# comment", "# another comment"),
        ("Module docstring", "Edited"),
        ("Class docstring", "Edited"),
        ("Method docstring", "Edited"),
        ("Coroutine docstring", "Edited"),
        ('"""Method docstring."""', ""),
        ("value + 1", "(value\n+1)"),
    ],
)
def test_hash_source_code_ignores_comments_docstrings_and_formatting(tmp_path, old, new):
    assert old in SOURCE
    assert hash_text(tmp_path, SOURCE.replace(old, new)) == hash_text(tmp_path, SOURCE)


@pytest.mark.parametrize(("old", "new"), [("+ 1", "+ 2"), ("+ 1", "- 1"), ('"counter"', '"other"'), ("value", "count")])
def test_hash_source_code_changes_with_code(tmp_path, old, new):
    assert hash_text(tmp_path, SOURCE.replace(old, new)) != hash_text(tmp_path, SOURCE)
