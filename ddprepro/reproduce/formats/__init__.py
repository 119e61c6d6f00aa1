"""The text formats of run reports. Each format is a module with a `render` function."""

from ddprepro.reproduce.formats import as_json, junit, markdown

FORMATS = {"json": as_json.render, "junit": junit.render, "markdown": markdown.render}
