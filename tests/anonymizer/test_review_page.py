"""The review page in a real browser, from a gesture to the pixels of the new output."""

import io
import os
from pathlib import Path

import pytest
from browser_helpers import NAME, check_on_a_phone, watched_tab, without_faults
from cover_helpers import MASK, anonymize, coco, find_red, is_red, load, save, scene
from playwright.sync_api import expect
from review_helpers import frames_showing, pair, visible, walkers

LEFT_BODY, RIGHT_BODY = {"bbox": [10, 8, 16, 32]}, {"bbox": [40, 8, 16, 32]}
LEFT_FACE = {"bbox": [14, 9, 8, 8], "category_id": 2}


@pytest.fixture(scope="module")
def shared_tab():
    with watched_tab(1280, 800, lambda request: request.url.startswith("file:")) as watched:
        yield watched


@pytest.fixture
def tab(shared_tab, here, monkeypatch):
    find_red(monkeypatch, subjects=("faces",))
    shared_tab[0].set_viewport_size({"width": 1280, "height": 800})
    with without_faults(*shared_tab) as tab:
        yield tab


def review(tab, *options):
    """Run the command and open its page. Returns what saves, repeats the command and reloads."""
    assert anonymize("in", "--to", "out", *MASK, *options) == 0
    tab.goto(Path("out/review.html").absolute().as_uri())

    def apply(save=lambda: tab.keyboard.press("Control+s"), reload=True):
        with tab.expect_download() as download:
            save()
        assert (
            anonymize("in", "--to", "out", *MASK, *options, "--corrections", download.value.path())
            == 0
        )
        if reload:
            tab.reload()

    return apply


def drag(tab, size, *points):
    """Points are in the picture's pixels. One point makes a click."""
    sheet = tab.locator("#sheet").bounding_box()
    for index, (x, y) in enumerate(points):
        zoom = sheet["width"] / size[0]
        tab.mouse.move(sheet["x"] + x * zoom, sheet["y"] + y * zoom)
        if not index:
            tab.mouse.down()
    tab.mouse.up()


def press(tab, keys):
    for key in keys.split():
        tab.keyboard.press(key)


def red_on_screen(tab):
    return is_red(load(io.BytesIO(tab.locator("#sheet").screenshot()))).mean()


def test_two_rounds_by_mouse(tab):
    def click(name):
        tab.get_by_role("button", name=name, exact=True).click()

    save("in/a.png", pair())
    apply = review(tab, *coco({"a.png": [LEFT_BODY, LEFT_FACE]}))
    assert red_on_screen(tab) == pytest.approx(16 * 32 / (64 * 48), abs=0.01)
    tab.get_by_label("What the drawn box holds").select_option("plates")
    drag(tab, (64, 48), (50, 42), (30, 6))
    drag(tab, (64, 48), (40, 20), (48, 20))
    for name in ("face", "body"):
        drag(tab, (64, 48), (18, 12))
        expect(tab.get_by_role("status")).to_contain_text(name)
    click("Keep visible")
    expect(tab.get_by_role("status")).to_contain_text("uncover body 1 and face 2")
    apply(lambda: click("Save corrections"))
    assert visible("out/a.png") == [1, 0]
    assert (load("out/a.png")[:, 30:37] == pair()[:, 30:37]).all()
    expect(tab.locator("#list button")).to_contain_text(
        ["D1 plate", "kept visible", "kept visible"]
    )

    drag(tab, (64, 48), (18, 30))
    click("Hide")
    drag(tab, (64, 48), (48, 20))
    click("Remove")
    apply()
    assert visible("out/a.png") == [0, 1]
    assert red_on_screen(tab) > 0.1


def test_by_keyboard_with_undo(tab):
    for name in ("a.png", "b.png", "c.png"):
        save(f"in/{name}", pair())
    both = [LEFT_BODY, RIGHT_BODY]
    given = coco({"a.png": both, "b.png": both, "c.png": [LEFT_BODY]})
    apply = review(tab, *given, "faces=model", "closer=false")
    expect(tab.locator("#name")).to_have_text("c.png")
    press(tab, "m h n Shift+M Delete n m k p z")
    expect(tab.locator("#name")).to_have_text("b.png")
    press(tab, "z y n d ArrowDown ArrowDown Shift+ArrowRight")
    apply(reload=False)
    assert [visible(f"out/{name}.png") for name in "abc"] == [[0, 1], [0, 0], [0, 0]]
    row = (load("out/b.png") == 127).all(-1)[:, 32]
    assert row.nonzero()[0].tolist() == list(range(20, 32))  # with the margin of a face

    press(tab, "Delete")  # The page is out of date, but knows what it has saved.
    apply()
    assert not (load("out/b.png") == 127).all(-1)[:, 32].any()
    assert visible("out/a.png") == [0, 1]


def test_leaving_with_unsaved_work_asks_first(tab, shared_tab):
    save("in/a.png", pair())
    review(tab, *coco({"a.png": []}))
    tab.get_by_role("button", name="Draw a box").click()
    tab.reload()
    assert shared_tab[1].pop() == "beforeunload"


@pytest.mark.parametrize(("name", "clock", "cut"), [("v.mp4", 0, 0), ("v.ts", 5, 2)])
def test_a_video_by_track_and_time_range(tab, name, clock, cut):
    """The second is converted for the browser, has a late clock, and loses its first frames."""
    Path("in").mkdir()
    walkers(f"in/{name}", clock)
    options = "--review-originals", "video.bridge=0", f"video.start={cut / 10}"
    apply = review(tab, "--target", "faces", *options)
    tab.wait_for_function("() => document.querySelector('video').readyState > 1")
    press(tab, ". " * (5 - cut))
    drag(tab, (128, 96), (22, 20))
    press(tab, "k i . . . . .")
    drag(tab, (128, 96), (2, 2), (100, 44))
    press(tab, "i")
    tab.get_by_label("to", exact=True).fill("1.3")
    press(tab, "Escape v")
    tab.wait_for_function("() => document.querySelector('video').readyState > 1")
    expect(tab.locator("#clock")).to_have_text("1.00 s")
    apply()
    upper, lower = frames_showing(f"out/{name}")
    assert ([cut + number for number in upper], lower) == ([*range(5, 10), *range(14, 30)], [])


def test_names_stay_text_and_every_file_is_shown(tab):
    names = [f"{NAME}.png", "a #?%20'\"\\)(.png", "</script>.png", os.fsdecode(b"\xff.png")]
    for name in names:
        save(f"in/{name}", scene())
    Path(f"in/{NAME}.jpg").write_text("broken")
    Path(f"in/{NAME}.txt").touch()
    command = ("in", "--to", "out", *MASK, f"bodies='{NAME}'", "--target", "bodies", "closer=false")
    assert anonymize(*command) == 2
    tab.goto(Path("out/review.html").absolute().as_uri())
    for _ in names:
        tab.wait_for_function("() => document.images[0].naturalWidth === 64")
        press(tab, "a n")
    with tab.expect_download() as download:
        press(tab, "s")
    assert anonymize(*command, "--corrections", download.value.path()) == 2
    assert not any(is_red(load(f"out/{name}")).any() for name in names)

    tab.get_by_label("Find a file").fill("ONERROR")
    tab.locator("#files").select_option(index=0)
    assert f"mask; found by {NAME} at a score of 0.3" in tab.inner_text(".summary")
    tab.set_viewport_size({"width": 360, "height": 740})
    tab.wait_for_function("() => document.images[0].naturalWidth === 64")
    check_on_a_phone(tab)
