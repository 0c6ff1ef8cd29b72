"""The page in a real browser."""

import shutil

import pytest

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.mark.skipif(CHROMIUM is None, reason="chromium is not installed")
def test_page_stands_alone_and_opens_on_the_answer(request, tmp_path):
    sync_api = pytest.importorskip("playwright.sync_api")
    reports = [request.getfixturevalue(name).report for name in ("known", "hostile")]
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        page, problems, requests = browser.new_page(viewport={"width": 1100, "height": 800}), [], []
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda sent: requests.append(sent.url))
        for report in reports:
            address = shutil.copy(report.folder / "report.html", tmp_path / f"{report.folder.name}.html").as_uri()
            requests.clear()
            page.goto(address)
            assert [url for url in requests if not url.startswith("data:")] == [address]
            assert problems == []
            assert page.inner_text("body").splitlines()[0] == report.text.splitlines()[2]

            figures = page.locator("figure").all()
            assert {one.get_attribute("id").removeprefix("figure-") for one in figures} == report.figures
            for image in page.locator("figure img").all():
                assert image.is_visible()
                assert image.evaluate("image => image.complete && image.naturalWidth > 300")
            assert page.locator("#figure-forest").bounding_box()["y"] < 500
            assert page.evaluate("document.documentElement.scrollWidth") <= 1100
        browser.close()
