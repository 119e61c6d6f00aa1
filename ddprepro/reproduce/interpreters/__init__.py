"""The interpreter under test: asking what it has, and building one for another torch with uv."""
