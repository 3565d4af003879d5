"""A test that uses `visit` runs once in Chromium and once in Firefox."""

import pytest

from tests.report.browsers import STARTERS, Page


@pytest.fixture(scope="session", params=list(STARTERS))
def browser(request, tmp_path_factory):
    """A Selenium driver, and the folder that it downloads into."""
    downloads = tmp_path_factory.mktemp("downloads")
    with STARTERS[request.param](downloads) as driver:
        yield driver, downloads
        # On quitting, Selenium may wait ten seconds for the thread of its closed socket.
        if connection := getattr(driver, "_websocket_connection", None):
            connection.response_wait_timeout = 0.1


@pytest.fixture
def visit(browser):
    """Opens a file in a tab of its own. The test fails if the page raises, logs an error or asks for anything else."""
    pages = []

    def open_file(path, width=1280, height=800, before=""):
        pages.append(Page(*browser, path, width, height, before))
        return pages[-1]

    yield open_file
    faults = [fault for page in pages for fault in page.faults()]
    for page in pages:
        page.release()
    assert not faults
