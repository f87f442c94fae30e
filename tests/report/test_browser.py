"""The page in headless Chromium. Every test also requires a silent console, and no request."""

import os
import shutil

import pytest
from databases import decided, measured, sample, tunewell, written
from playwright.sync_api import expect, sync_playwright
from tools import need

PATIENCE_MS = 60_000
FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]
KERNEL, DEVICE, SOLVER, NAME = (
    "</script><script>alert(1)",
    "<b>GPU</b> &amp;",
    "Gemm<256, 128>",
    "<i>%{x}</i>",
)


@pytest.fixture(scope="module")
def browser():
    need("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=FLAGS, chromium_sandbox=os.geteuid() != 0
        )


@pytest.fixture
def visit(browser, tmp_path):
    context, faults = browser.new_context(), []
    context.set_default_timeout(PATIENCE_MS)
    expect.set_options(timeout=PATIENCE_MS)

    def visit(records, width=1200, height=600):
        path = tmp_path / "report.html"
        assert tunewell("report", written(tmp_path / "db.json", records), "-o", path).status == 0
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": height})
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url == path.as_uri() or faults.append(request.url))
        page.goto(path.as_uri())
        return page

    yield visit
    context.close()
    assert not faults


def everything():
    """Enough for every plot, under names that look like markup."""
    for device, usual in (DEVICE, 8), ("other", 128):
        for n in 64, 1024, 256:
            own, best = {"kernel": KERNEL, "device": device}, 32 if n == 1024 else usual
            configs = [{"solver": solver, NAME: size} for solver in (SOLVER, "<br>") for size in (8, 32, 128)]
            for at, config in enumerate(configs):
                yield measured(
                    n,
                    time_ms=n * (1.0 if config == {"solver": SOLVER, NAME: best} else 2.0 + at),
                    config=config,
                    **own,
                )
            crashed = {"solver": "<img src=x>", NAME: 1}
            yield measured(n, time_ms=None, config=crashed, status="crash", notes={"reason": "<!--"}, **own)
            notes = {"default": {"config": configs[1], "time_ms": 3.0 * n}, "peaks": [100.0, 20.0]}
            notes |= {"work": {"flops": 1e4 * n * n, "traffic": 1e5 * n}}
            yield decided(n, time_ms=1.0 * n, config={"solver": SOLVER, NAME: best}, notes=notes, **own)


def card(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title, exact=True))


def test_every_plot_is_drawn_when_it_comes_near_and_names_stay_text(visit):
    page = visit(everything())
    assert page.locator(".js-plotly-plot").count() < page.locator(".plot").count() == 9
    for plot in page.locator(".plot").all():
        plot.scroll_into_view_if_needed()
        expect(plot.locator(".point, .js-line, .hm image").first).to_be_attached()
    assert not card(page, "Not plotted").count()
    assert {KERNEL, DEVICE} <= set(page.locator("td").all_text_contents())
    assert {DEVICE, SOLVER, NAME, "<br>"} <= set(page.locator(".ytick text").all_text_contents())
    sizes = card(page, "The winner across problem sizes")
    assert sizes.locator(".legendtext").all_text_contents() == [f"{NAME}=8", f"{NAME}=32"]
    sizes.locator(".scatterlayer .point").first.hover(force=True)
    expect(sizes.locator(".hovertext")).to_contain_text(f"{NAME}=8")
    assert not page.locator("main img, main i").count()


def test_tables_sort_filter_and_lead_to_a_problem(visit):
    page = visit(everything())
    problems = card(page, "Problems")
    sizes = problems.locator("td:first-child")
    expect(sizes).to_have_text(["64", "256", "1024"])
    problems.get_by_role("button", name="time").dblclick()
    expect(sizes).to_have_text(["1024", "256", "64"])
    problems.get_by_role("searchbox").fill("n=256")
    expect(sizes).to_have_text(["256"])
    sizes.click()
    expect(card(page, "Winner")).to_contain_text("256 ms")
    expect(card(page, "Winner")).to_contain_text("3.00\N{MULTIPLICATION SIGN}the default's speed")
    page.locator("nav [name=device]").select_option(label="other")
    expect(card(page, "Most frequent winner")).to_contain_text(f"{NAME}=128")


def test_a_narrow_window_in_light_and_dark(visit):
    page = visit(everything(), width=360, height=1200)
    plot = page.locator(".main-svg").first
    expect(plot).to_have_css("background-color", "rgb(255, 255, 255)")
    page.emulate_media(color_scheme="dark")
    expect(plot).to_have_css("background-color", "rgb(24, 28, 37)")
    page.get_by_role("button", name="Light or dark").click()
    expect(plot).to_have_css("background-color", "rgb(255, 255, 255)")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.evaluate("document.querySelector('#overview td.code').append(' WIDE=1,'.repeat(40))")
    page.evaluate("document.querySelector('#overview td.code').classList.add('long')")
    assert page.locator("#overview tbody tr").first.bounding_box()["height"] < 40


def test_what_the_data_cannot_support_gets_a_sentence(visit):
    page = visit([*sample(), measured(kernel="broken", time_ms=None, status="crash")], height=3000)
    for row in card(page, "Kernels and devices").locator("tbody tr").all():
        kernel = row.locator("td").first.text_content()
        row.click()
        expect(page.locator("nav [name=kernel]")).to_have_value(kernel)
        expect(card(page, "Not plotted")).to_contain_text("Roofline. It needs")
        assert card(page, "No config worked").count() == (kernel == "broken")


def test_the_page_claims_no_more_than_the_data_holds(visit):
    def problem(n):
        return {**dict.fromkeys("abcd", 1000 + n % 2), "n": n}

    records = [
        measured(1, block, 9.0 - block, problem=problem(n), taken="")
        for n in (1, 2, 3)
        for block in (1, 2, 3)
    ]
    notes = {"default": {"config": {"BLOCK": 1}, "time_ms": 8.0}}
    page = visit([*records, decided(1, 3, 6.0, problem=problem(1), notes=notes)], height=3000)
    expect(card(page, "Most frequent winner")).to_contain_text("1win in 1 problem")
    expect(card(page, "Not plotted")).to_contain_text("Only BLOCK varies")
    expect(card(page, "Best time against trials")).not_to_contain_text("within 5%")
    sizes = card(page, "The winner across problem sizes")
    expect(sizes.locator(".xtitle")).to_have_text("n")
    expect(sizes.locator(".scatterlayer .point")).to_have_count(1)
    page.locator("nav [name=problem]").select_option(index=1)
    labels = page.locator(".textpoint", has_text="default")
    expect(labels).to_have_count(2)
    for title in "Best time against trials", "Spread of all configs":
        area = card(page, title).locator(".nsewdrag").bounding_box()
        label = card(page, title).locator(labels).bounding_box()
        for start, length in ("x", "width"), ("y", "height"):
            assert area[start] <= label[start] <= area[start] + area[length] - label[length]
