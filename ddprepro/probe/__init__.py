"""The code that runs in the interpreter under test: Python 3.8 and later, standard library only."""
