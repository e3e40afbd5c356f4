"""The pages in Chromium: wide, narrow and printed."""

import json
import os
import shutil

import pytest
from selenium import webdriver

pytestmark = [pytest.mark.slow, pytest.mark.network]

FLAGS = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
FLAGS += ["--disable-component-update", "--disable-sync"]
PAGES = ("simulation", "unevaluated", "federation", "site", "explanation", "large_report")
PAPER_WIDTH = 688  # A4 less the page's margins, in CSS pixels

# Returns the elements that overflow the viewport, except inside a scrolling table.
FIND_OVERFLOW_SCRIPT = """
const edge = document.documentElement.clientWidth + 1;
const scrolls = element => getComputedStyle(element.closest(".scroll") ?? element).overflowX == "auto";
return [...document.querySelectorAll("h1, p, li, dd, pre, img, svg, table")]
    .filter(element => element.getBoundingClientRect().right > edge && !scrolls(element))
    .map(element => element.outerHTML.slice(0, 80));
"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("chromium and chromedriver are not on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in [*FLAGS, f"--user-data-dir={tmp_path_factory.mktemp('profile')}", *["--no-sandbox"] * is_root]:
        options.add_argument(flag)
    # With both programs named, selenium downloads nothing.
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture(params=PAGES)
def page(request, outputs):
    return (outputs.pages.get(request.param) or request.getfixturevalue("large_report")).as_uri()


def load_page(browser, page, width, media="screen"):
    metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": media})
    browser.get(page)


def test_page_makes_no_request_and_has_no_script(browser, page):
    browser.get("about:blank")
    browser.get_log("performance"), browser.get_log("browser")
    load_page(browser, page, 1280)
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    requested = {
        event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"
    }
    assert {url for url in requested if not url.startswith("data:")} == {page}
    assert browser.get_log("browser") == []  # a request that the page's own policy blocked would be logged here
    assert browser.execute_script("return document.scripts.length") == 0
    assert browser.execute_script("return [...document.images].every(image => image.naturalWidth)")


@pytest.mark.parametrize(("width", "media"), [(1280, "screen"), (340, "screen"), (PAPER_WIDTH, "print")])
def test_page_has_no_horizontal_overflow(browser, page, width, media):
    load_page(browser, page, width, media)
    assert browser.execute_script(FIND_OVERFLOW_SCRIPT) == []
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width


def test_page_escapes_user_markup(browser, outputs):
    load_page(browser, outputs.pages["simulation"].as_uri(), 1280)
    holdings = browser.find_element("id", "holdings").text
    assert outputs.label in holdings
    assert outputs.site in holdings


def test_bar_width_is_proportional_to_score(browser, outputs):
    load_page(browser, outputs.pages["simulation"].as_uri(), 340)
    text_alone = next(run for run in outputs.results["runs"] if run["modalities"] == ["text"])
    track, bar = browser.find_elements("css selector", "#modalities tr:last-child rect")[:2]
    assert bar.rect["width"] / track.rect["width"] == pytest.approx(text_alone["accuracy"], abs=0.02)


def test_summary_fits_first_screen_with_hundred_sites(browser, large_report):
    load_page(browser, large_report.as_uri(), 1280)
    sites = browser.find_element("id", "sites").rect
    assert sites["y"] + sites["height"] < 800
    assert len(browser.find_elements("css selector", "#comparison .bars tbody tr")) == 5
    assert len(browser.find_elements("css selector", "#holdings td")) == 100 * 50


def test_printed_page_may_break_after_any_section(browser, outputs):
    """Where it may not, Chromium ends the page between the next heading and its chart."""
    load_page(browser, outputs.pages["simulation"].as_uri(), PAPER_WIDTH, "print")
    ends = browser.find_elements("css selector", "section > :last-child")
    assert {end.value_of_css_property("break-after") for end in ends} == {"auto"}
