"""The tests that cannot pass, and why. docs/testing.md lists them too."""

CANNOT_PASS: dict[str, str] = {}
