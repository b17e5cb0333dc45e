"""The machine's own Chromium, kept off the network."""

import shutil

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_FLAGS = ("gpu", "quic", "background-networking", "component-update", "sync")


def launch(playwright):
    """None if there is no Chromium on PATH."""
    path = next(filter(None, map(shutil.which, _NAMES)), None)
    flags = ["--no-first-run", *(f"--disable-{name}" for name in _FLAGS)]
    return path and playwright.chromium.launch(executable_path=path, args=flags)
