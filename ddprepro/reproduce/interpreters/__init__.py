"""Inspects the Python interpreter that runs the cases, and builds environments for other torch versions with uv."""
