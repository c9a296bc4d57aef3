"""Chromium, and tabs that note whatever a page should not do."""

import re
import shutil
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from skerry.sdk.settings import find_settings
from skerry.sdk.sign_in import sign_in_link
from tests.service.process import missing

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PROGRAMS = "chromium-headless-shell", "chromium", "chromium-browser"
"""The first draws no window around a page, which in the others costs more than the page."""
PATIENCE_MS = 60_000
expect.set_options(timeout=PATIENCE_MS)


@contextmanager
def chromium():
    if not (path := next(filter(None, map(shutil.which, PROGRAMS)), None)):
        missing("Chromium is not installed: apt-get install chromium-headless-shell")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=FLAGS)
        try:
            yield browser
        finally:
            browser.close()


class Tab:
    """`server` has a `url` and a `token`. Leaving the block fails if the page has misbehaved."""

    def __init__(self, browser, server, **options):
        self.server = server
        self.context = browser.new_context(viewport={"width": 1360, "height": 900}, **options)
        self.context.set_default_timeout(PATIENCE_MS)
        self.page = page = self.context.new_page()
        self.requests, self.errors = [], []
        self.may_be_refused = False
        """Chromium logs each failed request as an error, also those that a test asks for."""
        self.context.on("request", lambda request: self.requests.append(request))
        page.on("console", lambda said: said.type == "error" and self.errors.append(said.text))
        page.on("pageerror", lambda error: self.errors.append(error.stack))

    def sign_in(self, view="", token=None, name=""):
        link, _ = sign_in_link(find_settings(self.server.url, token or self.server.token), None)
        self.page.goto(link.replace("#/?", f"#/{view}{'&' if '?' in view else '?'}"))
        expect(self.page.locator("#user")).to_contain_text(f"Signed in as {name}")
        return self.page

    def visit(self, view):
        self.page.goto(f"{self.server.url}/#/{view}")

    def asked(self, route):
        return [each for each in self.requests if each.url.partition("?")[0].endswith(route)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.context.close()
        excused = "Failed to load resource" if self.may_be_refused else ()
        assert [error for error in self.errors if not error.startswith(excused)] == []
        urls = [request.url for request in self.requests]
        assert [url for url in urls if not url.startswith((f"{self.server.url}/", "blob:"))] == []
        assert [url for url in urls if "skt_" in url] == []


def faint(page):
    """What has too little contrast."""
    return page.evaluate(Path(__file__).with_name("contrast.js").read_text())


def chart(page, title):
    return page.locator(f'.plot[aria-label^="{title}."]')


def card(page, title):
    return page.get_by_role("region", name=title, exact=True)


def says(page, title, text):
    expect(chart(page, title)).to_have_attribute("aria-label", re.compile(text))


def shows_state(page, state):
    expect(page.locator(".heading .badge")).to_have_text(state)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).press("Enter")


def downloaded(within, name):
    """`within` is a page, or a part of one."""
    with getattr(within, "page", within).expect_download() as download:
        press(within, name)
    return Path(download.value.path()).read_bytes()


def ask_again(page):
    """Spares a test the pause between polls. It is what a tab does when it is shown again."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def pass_time(page, seconds=3):
    """The same with nothing else to it. The test has installed the page's clock."""
    page.clock.fast_forward(seconds * 1000)


def assert_legible(page):
    """Nothing is wider than the screen, or too faint in either theme."""
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]
    for theme in "light", "dark":
        page.emulate_media(color_scheme=theme)
        assert faint(page) == []
