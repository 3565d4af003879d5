"""Stock Chromium and Firefox behind one small interface. Neither they nor Selenium reach the network."""

import os
import shutil
import time

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.common.actions.pointer_input import PointerInput

PATIENCE = 60  # seconds; only a failing test waits that long
CHROMIUM_FLAGS = (
    "--headless",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    *(f"--disable-{name}" for name in ("gpu", "quic", "background-networking", "component-update", "sync")),
    "--disable-dev-shm-usage",
    "--disable-smooth-scrolling",
)
FIREFOX_PREFERENCES = {
    "app.normandy.enabled": False,
    "app.update.disabledForTesting": True,
    "browser.download.alwaysOpenPanel": False,
    "browser.download.folderList": 2,
    "browser.region.update.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "extensions.update.enabled": False,
    "general.smoothScroll": False,
    "media.gmp-manager.updateEnabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "toolkit.telemetry.enabled": False,
    "toolkit.telemetry.unified": False,
}
# The pages' security policy forbids every request, so an attempt shows as a failed load or, in Chromium, a violation.
WATCH = """
    const faults = window.faults = [];
    addEventListener("error", (event) => faults.push(event.message ?? "a resource failed to load"), true);
    addEventListener("unhandledrejection", (event) => faults.push(String(event.reason)));
    addEventListener("securitypolicyviolation", (event) => faults.push(`blocked ${event.blockedURI}`));
    console.error = (...words) => faults.push(words.join(" "));
"""


def _program(*names):
    """Selenium would download a browser or driver whose path it is not given."""
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"needs {names[0]} on PATH")


def _chromium(downloads):
    options = webdriver.ChromeOptions()
    options.binary_location, options.enable_bidi = _program("chromium", "chromium-browser"), True
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium's sandbox does not start as root
    for flag in (*CHROMIUM_FLAGS, "--no-proxy-server", *["--no-sandbox"] * as_root):
        options.add_argument(flag)
    several = {"profile.default_content_setting_values.automatic_downloads": 1}
    options.add_experimental_option("prefs", {"download.default_directory": str(downloads), **several})
    return _start(webdriver.Chrome, options, webdriver.ChromeService(_program("chromedriver")))


def _firefox(downloads):
    options = webdriver.FirefoxOptions()
    options.binary_location, options.enable_bidi = _program("firefox-esr", "firefox"), True
    options.add_argument("--headless")
    for name, value in {**FIREFOX_PREFERENCES, "browser.download.dir": str(downloads)}.items():
        options.set_preference(name, value)
    return _start(webdriver.Firefox, options, webdriver.FirefoxService(_program("geckodriver")))


def _start(kind, options, service):
    options.set_capability("unhandledPromptBehavior", {"beforeUnload": "accept"})
    driver = kind(options=options, service=service)
    config = driver.command_executor.client_config
    config.websocket_timeout, config.websocket_interval = PATIENCE, 0.005
    driver.front_tab, driver.spare_tabs = None, []
    return driver


STARTERS = {"chromium": _chromium, "firefox": _firefox}


def wait_for(condition):
    """Return the first true result of `condition`."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the page never reached the expected state"
        time.sleep(0.02)
    return result


class Page:
    """One tab. Elements are named by CSS selectors, and `before` is a script that runs ahead of the page's own."""

    def __init__(self, driver, downloads, path, width, height, before):
        self._driver, self._downloads = driver, downloads
        self._tab = (
            driver.spare_tabs.pop() if driver.spare_tabs else driver.browsing_context.create(type="tab")
        )
        self.resize(width, height)
        script = driver.script.add_preload_script(f"() => {{ {WATCH} {before} }}", contexts=[self._tab])
        driver.browsing_context.navigate(context=self._tab, url=path.as_uri(), wait="complete")
        driver.script.remove_preload_script(script=script["script"])

    @property
    def driver(self):
        """The Selenium driver, with this tab in front."""
        if self._driver.front_tab != self._tab:
            self._driver.switch_to.window(self._tab)
            self._driver.front_tab = self._tab
        return self._driver

    def run(self, script, *arguments):
        """Run the body of a function in the page. A promise that it returns is awaited."""
        return self.driver.execute_script(script, *arguments)

    def texts(self, selector):
        """The text of each matching element that is displayed."""
        shown = "[...document.querySelectorAll(arguments[0])].filter((element) => element.checkVisibility())"
        return self.run(f"return {shown}.map((element) => element.innerText)", selector)

    def text(self, selector):
        """The text of the first matching element that is displayed, or None."""
        return next(iter(self.texts(selector)), None)

    def count(self, selector):
        return self.run("return document.querySelectorAll(arguments[0]).length", selector)

    def box(self, selector):
        """An element's left, top, right, bottom, width and height in the viewport."""
        return self.run(
            "return document.querySelector(arguments[0]).getBoundingClientRect().toJSON()", selector
        )

    def scrolls_sideways(self):
        return self.run("return document.documentElement.scrollWidth > document.documentElement.clientWidth")

    def resize(self, width, height):
        self.driver.browsing_context.set_viewport(
            context=self._tab, viewport={"width": width, "height": height}
        )

    def press(self, *keys, holding=None):
        """Type texts and `Keys`, with a modifier held down if one is given. A newline is Enter."""
        actions, keys = ActionChains(self.driver), [key.replace("\n", Keys.ENTER) for key in keys]
        if holding:
            actions.key_down(holding).send_keys(*keys).key_up(holding).perform()
        else:
            actions.send_keys(*keys).perform()

    def click(self, selector, times=1, pointer="mouse"):
        """Click, or with `pointer="touch"` tap, the middle of an element, whatever lies there by then."""
        box = self.box(selector)
        actions = ActionBuilder(self.driver, mouse=PointerInput(pointer, pointer), duration=0)
        for _ in range(times):
            actions.pointer_action.move_to_location(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
            actions.pointer_action.pointer_down().pointer_up()
        actions.perform()

    def download(self, name, start=None):
        """Return the bytes of the file that `start` downloads. By default, Ctrl+S starts it."""
        start() if start else self.press("s", holding=Keys.CONTROL)
        path = self._downloads / name
        # Firefox holds the name with an empty file while it writes under another.
        wait_for(lambda: list(self._downloads.iterdir()) == [path] and path.stat().st_size)
        content = path.read_bytes()
        path.unlink()
        return content

    def screenshot(self, path):
        self.driver.save_screenshot(str(path))

    def faults(self):
        """The page's errors and requests since the last call."""
        return self.run("return faults.splice(0)") if self._tab else []

    def close(self):
        """Close the tab, as a user would."""
        assert not self.faults()
        self._driver.browsing_context.close(self._tab)
        self._tab = None

    def release(self):
        """Leave the tab to the next test, because a new one takes a second to start."""
        if self._tab and self._driver.spare_tabs:
            self._driver.browsing_context.close(self._tab)
        elif self._tab:
            self._driver.spare_tabs.append(self._tab)
