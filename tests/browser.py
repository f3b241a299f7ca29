"""One headless Chromium for all the tests of pages."""

import os
import shutil

import pytest

OFFLINE = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
HTML = '<img src=x onerror="document.title=1"><script>alert(1)</script><b>&amp;</b>'


# Playwright keeps an event loop running in this thread, which must not outlast a module's tests.
@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no chromium on PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture(scope="module")
def profile(browser):
    context = browser.new_context()
    context.set_default_timeout(120_000)
    return context


@pytest.fixture
def new_tab(profile):
    """new_tab(address) is a blank tab that may load nothing from elsewhere, and raise no error."""
    faults = []

    def tab(address):
        page = profile.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda x: x.url.startswith((address, "data:")) or faults.append(x.url))
        return page

    yield tab
    for page in profile.pages:
        page.close()
    assert faults == []
