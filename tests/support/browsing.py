"""Debian's Chromium. With MPC_TEST_SCREENSHOTS set to a folder, each page that a test looks at is saved there."""

import contextlib
import os
import shutil
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from support.prerequisites import lacking

_PATIENCE = int(os.environ.get("MPC_TEST_PATIENCE", 180)) * 1000
expect.set_options(timeout=_PATIENCE)


@contextlib.contextmanager
def chromium():
    if not (program := shutil.which("chromium")):
        lacking("no chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--no-proxy-server", "--disable-gpu"])


class Tab:
    """It fails on a script's error, a breach of the content security policy, and a request to any other place."""

    def __init__(self, browser, url):
        self.page, self.url, self.faults = browser.new_page(viewport={"width": 1100, "height": 720}), url, []
        self.page.set_default_timeout(_PATIENCE)
        self.page.on("pageerror", self.faults.append)
        self.page.on("console", lambda told: "Content Security" in told.text and self.faults.append(told.text))
        self.requested = []
        self.page.on("request", lambda request: self.requested.append(request.url))
        self.page.goto(url)

    def sign_in(self, secret, account=None):
        if account:
            self.page.locator("#account").fill(account)
        self.page.locator("#secret").fill(secret)
        self.page.keyboard.press("Enter")
        return self

    def go(self, page):
        self.page.goto(f"{self.url}/#{page}")

    def press(self, name, role="button"):
        self.page.get_by_role(role, name=name).first.press("Enter")

    def download(self, name, role="button"):
        with self.page.expect_download() as started:
            self.press(name, role)
        return started.value.path()

    def sees(self, text, picture=None):
        """The page shows the text, has none of the tests' markup as an element, and fits a telephone."""
        expect(self.page.locator("body")).to_contain_text(text, use_inner_text=True)
        assert self.page.locator("marquee").count() == 0 and self.faults == []
        assert all(url.startswith((self.url, "data:", "blob:")) for url in self.requested)
        for width in (360, 1100) if picture else ():
            self.page.set_viewport_size({"width": width, "height": 720})
            assert self.page.locator("html").evaluate("page => page.scrollWidth") <= width, picture
            if folder := os.environ.get("MPC_TEST_SCREENSHOTS"):
                self.page.screenshot(path=Path(folder, f"{picture}-{width}.png"), full_page=True)
