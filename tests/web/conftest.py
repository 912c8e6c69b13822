import pytest
from browser import LAPTOP, chromium


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture
def page(browser):
    """Afterwards, no script has failed and nothing was fetched from elsewhere."""
    page, errors, addresses = browser.new_page(viewport=LAPTOP), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda note: note.type == "error" and "Failed to load" not in note.text and errors.append(note))
    page.on("request", lambda request: addresses.append(request.url))
    yield page
    page.close()
    assert not errors and all(each.startswith(("http://127.0.0.1:", "file:", "data:")) for each in addresses)
