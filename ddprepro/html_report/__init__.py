"""The HTML reports. Each is one file that has no script and fetches nothing."""
