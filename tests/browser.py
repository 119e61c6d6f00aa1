"""Opens an HTML report in headless Chromium, and asserts what must be true of every report."""

import shutil

import pytest

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
needs_browser = pytest.mark.skipif(not CHROMIUM, reason="needs chromium, chromium-browser or google-chrome on PATH")

# Returns each text whose contrast with its background is below the 4.5 that WCAG asks for.
LOW_CONTRAST = """() => {
  const luminance = colour => colour.match(/[\\d.]+/g).slice(0, 3).map(value => value / 255)
    .map(value => value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4)
    .reduce((sum, value, index) => sum + value * [0.2126, 0.7152, 0.0722][index], 0.05);
  const background = element => {
    const colour = getComputedStyle(element).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? background(element.parentElement) : colour;
  };
  return [...document.body.querySelectorAll("*")]
    .filter(element => [...element.childNodes].some(node => node.nodeType === 3 && node.data.trim()))
    .filter(element => {
      const style = getComputedStyle(element);
      const ratio = luminance(element.closest("svg") ? style.fill : style.color) / luminance(background(element));
      return Math.max(ratio, 1 / ratio) < 4.5;
    }).map(element => element.outerHTML);
}"""


def open_report(browser, path):
    """Return the page, with every section opened."""
    page = browser.new_page()
    page.set_default_timeout(300_000)
    requests, messages = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: messages.append(message.text))  # The page's own policy would report here.
    page.route(lambda url: not url.startswith("file:"), lambda route: route.abort())
    page.goto(path.as_uri())
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    assert page.locator("script, img, iframe, object, embed, form, marquee, [src], [onerror]").count() == 0
    for target in page.eval_on_selector_all("a", "links => links.map(link => link.getAttribute('href'))"):
        assert target.startswith("#") and page.locator(target).count() == 1
    backgrounds = set()
    for scheme, width in ("dark", 360), ("light", 1200):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate(LOW_CONTRAST) == []
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
    assert (len(requests), messages) == (1, [])
    return page


def texts(page, selector):
    """Return the visible text of each element that the selector matches, on one line."""
    return [" ".join(text.split()) for text in page.locator(selector).all_inner_texts()]
