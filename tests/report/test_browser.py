"""The page in headless Chromium. Every test also requires a silent console, and no request."""

import ast
import os
import re
import shlex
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
    context, faults = browser.new_context(permissions=["clipboard-read", "clipboard-write"]), []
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
    expect(card(page, "Winner")).to_contain_text(f"{NAME}=128")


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


FIXED = {"use_cmem": 1, "layout": "rows"}


def convolution(count=2700):
    """One problem, with more configs than the page holds. Trial 2,638 wins."""
    for at in range(count):
        config = {"block_size_x": at // 64, "block_size_y": at % 64, "tile": [at % 2, 128], **FIXED}
        time_ms = {2637: 0.554, 1: 1.554}.get(at, 0.6 if at == 32 * 64 + 4 else 2.0 + at)
        yield measured(config=config, time_ms=time_ms, notes={"trial": at + 1})
        yield from [decided(config=config, time_ms=time_ms)] if at == 2637 else []
    yield measured(config=config, device="NVIDIA A100")


def copied(page, place, form):
    page.evaluate("document.getElementById('copied').replaceChildren()")
    place.get_by_role("button", name=f"Copy as {form}").click()
    expect(page.get_by_role("status")).to_contain_text(f"Copied as {form}")
    return page.evaluate("navigator.clipboard.readText()")


def test_every_winner_and_config_is_copied_whole(visit):
    plain = {"BLOCK": 64, "EVEN": True, "SCALE": 1.0, "OFF": None, "num_warps": 4, "maxnreg": None}
    odd = {"BLOCK": "64", "T": "unsigned int", "TILE": [8, 4], "LONG": "x'" * 200, "BIG": 2**70}
    odd |= {f"P{at}": at for at in range(70)} | {"OPTIONS": "-O2 -funroll-loops"}
    records = [decided(n, config=plain) for n in (1, 2)] + [measured(n, config=plain) for n in (1, 2)]
    records += [measured(config=plain | {"BLOCK": 8}, status="crash"), decided(kernel="z", config=odd)]
    page = visit([*records, decided(kernel="zz", config={"TEXT": "x" * 30_000})])
    rows = [
        card(page, title).locator("tbody tr").first
        for title in ("Kernels and devices", "Problems", "Configs")
    ]
    for place in card(page, "Most frequent winner"), *rows:
        assert ast.literal_eval(copied(page, place, "Python dict")) == plain
    assert ast.literal_eval(copied(page, card(page, "Failures by cause"), "Python dict"))["BLOCK"] == 8
    assert copied(page, rows[1], "triton.Config") == (
        'triton.Config({"BLOCK": 64, "EVEN": True, "OFF": None, "SCALE": 1.0}, maxnreg=None, num_warps=4)'
    )
    assert copied(page, rows[1], "-D flags") == "-DBLOCK=64 -DEVEN=1 -DSCALE=1.0 -Dnum_warps=4"
    expect(rows[0]).to_contain_text("BLOCK=64 (+5 more)")
    expect(card(page, "Configs")).to_contain_text("Every config here also has EVEN=True, OFF=None")

    page.locator("nav [name=kernel]").select_option("z")
    winner = card(page, "Winner")
    expect(winner).to_contain_text("(+12 more)")
    assert ast.literal_eval(copied(page, winner, "Python dict")) == odd
    assert '"TILE": (8, 4)' in copied(page, winner, "triton.Config")
    page.evaluate("navigator.clipboard.writeText = () => Promise.reject(new Error('refused')); 0")
    words = set(shlex.split(copied(page, winner, "-D flags")))
    assert {"-DT=unsigned int", "-DTILE=8, 4", f"-DLONG={odd['LONG']}", "-DP69=69", "-O2"} <= words
    page.locator("#overview tbody tr").last.get_by_role("button", name="Python dict").click()
    expect(page.get_by_role("status")).to_contain_text("too large")


def test_selecting_text_or_copying_does_not_open_a_row(visit):
    page = visit(everything())
    page.clock.install()
    row = card(page, "Problems").locator("tbody tr").last
    cell, before = row.locator("td").first, page.url
    cell.scroll_into_view_if_needed()
    box = cell.bounding_box()

    def drag():
        page.mouse.move(box["x"] + 2, box["y"] + box["height"] / 2)
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"] - 2, box["y"] + box["height"] / 2, steps=3)
        page.mouse.up()

    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 3600)
    for select in drag, lambda: page.mouse.dblclick(box["x"] + 20, box["y"] + box["height"] / 2):
        page.evaluate("getSelection().empty()")
        select()
        page.clock.run_for(1000)
        assert (page.evaluate("getSelection().toString()").strip(), page.url) == ("1024", before)
    page.evaluate("getSelection().empty()")
    row.get_by_role("button").first.click()
    row.get_by_role("button").first.press("Enter")
    page.clock.run_for(1000)
    assert page.url == before
    cell.click()
    page.clock.run_for(1000)
    expect(card(page, "Winner")).to_contain_text("n=1024")


def test_the_filter_finds_what_the_page_prints_and_says_when_it_searched_a_sample(visit):
    page = visit(convolution())
    configs, winner = card(page, "Configs"), ["554 \N{MICRO SIGN}s"]

    def found(text, table=configs):
        table.get_by_role("searchbox").fill(text)
        return table.locator("td.pinned").all_text_contents()

    for text in "block_size_x=32, block_size_y=4", "block_size_x = 32,block_size_y =4 use_cmem=1":
        assert found(text) == ["600 \N{MICRO SIGN}s"], text
    found("")
    for text in (
        *("trial=2638", "trial=2,638", "2638", "554 us", "554us", "time = 554 \N{GREEK SMALL LETTER MU}s"),
        *(
            "trial 2638: 554 \N{MICRO SIGN}s",
            "over the winner's=1.00x",
            "status=winner n=1",
            "winner status=ok",
        ),
        *("tile=[1, 128] 554 us", "tile=[1,128] layout=rows winner", "use_cmem rows 554 us"),
        *[copied(page, card(page, "Winner"), form) for form in ("Python dict", "triton.Config")],
        "-Dblock_size_x=41 -Dblock_size_y=13",
    ):
        assert found(text) == winner, text
    for text in "use_cmem=0", "54 us", "block_size_x=41 block_size_y=1 554 us", "absent=1", "tile=[1, 12]":
        assert found(text) == [], text
    expect(configs).to_contain_text("No row matches. Only a sample was searched: 2,000 of 2,700 configs.")
    overview = card(page, "Kernels and devices")
    assert found(overview.locator("td.code").first.text_content(), overview) == winner
    assert found("device=NVIDIA A100, use_cmem=1", overview) == ["1 ms"]
    expect(overview).not_to_contain_text("sample")


def test_the_address_keeps_the_problem_and_the_tables_through_devices_back_and_reload(visit):
    page = visit([*everything(), decided(7, kernel=KERNEL, device="third"), decided(kernel="z")])
    problems, winner = card(page, "Problems"), card(page, "Winner")
    problems.get_by_role("button", name="time").dblclick()
    problems.get_by_role("searchbox").fill(f"{NAME} 4")
    card(page, "What each value costs").locator("select").select_option("solver")

    def expect_view(device, problem):
        expect(page.locator("nav [name=device]")).to_have_value(device)
        expect(page.locator("nav [name=problem]")).to_have_value(problem)
        expect(problems.locator("td:first-child")).to_have_text(["1024", "64"])
        expect(problems.get_by_role("searchbox")).to_have_value(f"{NAME} 4")
        expect(card(page, "What each value costs").locator("select")).to_have_value("solver")

    problems.locator("td:first-child").last.click()
    expect_view(DEVICE, "n=64")
    page.locator("nav [name=device]").select_option("other")
    expect_view("other", "n=64")
    expect(winner).to_contain_text(f"{NAME}=128")
    page.locator("nav [name=device]").select_option("third")
    expect(page.locator("#view")).to_contain_text("The chosen problem has no plots on this device")
    page.locator("nav [name=device]").select_option("other")
    expect_view("other", "n=64")
    page.locator("nav [name=kernel]").select_option("z")
    expect(winner).to_contain_text("BLOCK=64")
    assert "problem" not in page.url
    page.go_back()
    expect_view("other", "n=64")
    page.reload()
    expect_view("other", "n=64")
    page.evaluate("history.go(-4)")
    expect_view(DEVICE, "all 3 problems")
    page.evaluate("location.hash = 'view=x&problem=99&problems.sort=%&problems.rows=-1'")
    expect(problems.locator("td:first-child")).to_have_text(["64", "256", "1024"])


def test_the_device_grid_follows_the_problem(visit):
    page = visit(everything(), height=3000)
    cells = card(page, "What each device loses on another's winner").locator(".heatmap-label text")
    for problem, losses in ("n=1024", {1}), ("n=64", {1, 2, 4}):
        page.locator("nav [name=problem]").select_option(problem)
        expect(card(page, "Winner")).to_contain_text(problem)
        expect(cells).to_have_count(4)
        assert {float(each[:-1]) for each in cells.all_text_contents()} == losses


@pytest.mark.parametrize("title", ["Best time against trials", "Spread of all configs"])
def test_a_zoomed_plot_has_ticks_that_differ(visit, title):
    page = visit(convolution(300), height=1500)
    plot = card(page, title).locator(".plot")
    ticks = [plot.locator(f".{axis}tick text") for axis in "xy"]
    expect(ticks[0].first).to_be_attached()
    first = seen = [each.all_text_contents() for each in ticks]
    for _ in range(4):
        page.clock.set_fixed_time(page.evaluate("Date.now()") / 1000 + 60)  # Two drags are no double click.
        box = plot.locator(".nsewdrag").bounding_box()
        page.mouse.move(box["x"] + 0.4 * box["width"], box["y"] + 0.4 * box["height"])
        page.mouse.down()
        page.mouse.move(box["x"] + 0.55 * box["width"], box["y"] + 0.6 * box["height"], steps=3)
        page.mouse.up()
        for each, before in zip(ticks, seen, strict=True):
            expect(each).not_to_have_text(before)
            expect(each.nth(1)).to_be_attached()
        seen = [each.all_text_contents() for each in ticks]
        assert all(len(set(each)) == len(each) for each in seen), seen
    # Plotly tells a double click by the time between two clicks, so it is told the time.
    page.clock.set_fixed_time(page.evaluate("Date.now()") / 1000 + 60)
    plot.locator(".nsewdrag").dblclick(force=True)
    for each, texts in zip(ticks, first, strict=True):
        expect(each).to_have_text(texts)


def test_narrowing_the_window_keeps_the_numbers_in_sight(visit):
    def config(at):
        return {f"BLOCK_SIZE_{name}": 16 << (at + place) % 5 for place, name in enumerate("MNKGH")}

    records = [
        measured(n, config=config(at), time_ms=1.0 + (at - n) % 5) for n in range(1, 19) for at in range(5)
    ]
    page = visit(records, width=1300, height=4000)
    values = card(page, "Winning values, from the smallest problem to the largest")
    expect(values.locator(".heatmap-label text")).to_have_count(5 * 18)
    for width in 900, 600, 340:
        page.set_viewport_size({"width": width, "height": 400})
        assert page.evaluate("document.documentElement.scrollWidth") == width
    values.scroll_into_view_if_needed()
    expect(values).to_contain_text(re.compile("lowest value.*its highest[4-6] of the 18 problems"))
    numbers = values.locator(".heatmap-label text").all_text_contents()
    assert len(numbers) >= 20 and set(numbers) == {"16", "32", "64", "128", "256"}
    page.locator("nav [name=problem]").select_option("n=5")
    time = card(page, "Configs").get_by_role("cell", name="1 ms")
    expect(time).to_be_attached()
    box = time.bounding_box()
    assert 0 < box["x"] < 340 - box["width"]
