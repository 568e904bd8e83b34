"""The live page, in a real browser."""

import dataclasses
import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
from playwright.sync_api import sync_playwright

from nca_envs import GrowingPhysics
from nca_envs.frames import WALL_COLOR
from nca_envs.grid.episodes import GridEpisodes
from nca_policies import BraiNCARule, CellRule, GrowingRule, PatternRule, Record, lesions, load
from nca_policies.rules.cell import ACTIVATIONS
from nca_policies.rules.perception import PERCEPTIONS, sobel
from nca_policies.serialization.agent_file import list_pretrained, read_record
from nca_training import evaluate, export, live
from tests.custom_tasks import MARKER_COLOR, Flood, Tint, make_flood_rule

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
UNSUPPORTED_ID_PARTS = ("3D", "Substrate", "Surgeon")
PRETRAINED_RULES = [
    name
    for name in list_pretrained()
    if (env_id := read_record(name).env_id).startswith("NCA/")
    and not any(word in env_id for word in UNSUPPORTED_ID_PARTS)
]
PHONE = {"viewport": {"width": 360, "height": 640}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page()


def open_page(tab, page, directory):
    """Open a page, paused at its start."""
    tab.goto(page.save(directory / "page.html").as_uri())
    tab.evaluate("world.then((w) => { document.getElementById('pause').click(); w.reset(); })")


def read_grid(tab):
    shape, grid = tab.evaluate("world.then((w) => [[-1, w.data.height, w.data.width], JSON.stringify([...w.grid()])])")
    return np.fromstring(grid[1:-1], np.float32, sep=",").reshape(shape)


def step_page_and_env(steps, rule, tab, directory):
    open_page(tab, live(rule), directory)
    task = rule.record.make_env().unwrapped.task
    task.damage = ()
    episodes = GridEpisodes(task, [np.random.default_rng(0)])
    start = episodes.grids[0].copy()
    masks = []
    for _ in range(steps):
        fire = episodes.draw_fire()
        masks.append("".join(map(str, fire.ravel().astype(int))))
        episodes.step(rule.predict(episodes.observe())[0], fire)
    tab.evaluate("(masks) => world.then((w) => masks.forEach((mask) => w.step([...mask].map(Number))))", masks)
    assert np.abs(episodes.grids[0] - start).max() > 0.05
    assert episodes.grids.any()
    return read_grid(tab), episodes.grids[0]


def randomize_rule(rule, env_id="NCA/Regenerate-v0", **kwargs):
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in rule.parameters():
            weight.copy_(0.3 * torch.randn(weight.shape, generator=generator) / weight.shape[-1] ** 0.5)
    rule.record = Record(env_id, kwargs)
    return rule


@pytest.mark.slow
@pytest.mark.parametrize("name", PRETRAINED_RULES)
def test_pretrained_rule_page_is_small_and_matches_env(name, tab, tmp_path):
    page_grid, env_grid = step_page_and_env(50, load(name), tab, tmp_path)
    tolerance = 1e-4
    if name == "brainca-pattern":
        # Its states reach 32, and it amplifies rounding: the env differs from itself when the rule is in float64.
        tolerance = 2 * np.abs(step_page_and_env(50, load(name).double(), tab, tmp_path)[1] - env_grid).max()
        assert 1e-4 < tolerance < 1e-2
    assert np.abs(page_grid - env_grid).max() < tolerance
    assert (tmp_path / "page.html").stat().st_size < 500_000


SMALL_ENV_KWARGS = {"target_size": 9, "grid_size": 9, "channels": 7}
RULE_FACTORIES = {
    **{
        name: lambda name=name: randomize_rule(GrowingRule(7, hidden=9, perception=name), **SMALL_ENV_KWARGS)
        for name in (*PERCEPTIONS, "learned")
    },
    **{
        name: lambda name=name: randomize_rule(CellRule(7, widths=[5, 7], activation=name), **SMALL_ENV_KWARGS)
        for name in ACTIVATIONS
    },
    "brainca": lambda: randomize_rule(BraiNCARule(7), **SMALL_ENV_KWARGS, max_update=0.05),
    "unwired": lambda: randomize_rule(PatternRule(5), "NCA/Pattern-v0", channels=5),
    "learned wiring": lambda: randomize_rule(
        PatternRule(5, long_range="learned", edges=2), "NCA/Pattern-v0", channels=5
    ),
    "cut edges": lambda: lesions.edges(
        randomize_rule(
            PatternRule(5, long_range="random", fusion="concat", message_size=3), "NCA/Pattern-v0", channels=5
        ),
        0.5,
        np.random.default_rng(0),
    ),
}


@pytest.mark.parametrize("name", RULE_FACTORIES)
def test_built_in_rule_page_matches_env(name, tab, tmp_path):
    page_grid, env_grid = step_page_and_env(6, RULE_FACTORIES[name](), tab, tmp_path)
    assert np.abs(page_grid - env_grid).max() < 1e-4


def test_page_applies_torus_and_state_noise(tab, tmp_path):
    rule = randomize_rule(GrowingRule(7), **SMALL_ENV_KWARGS, torus=True)
    rule.torus = True
    page_grid, env_grid = step_page_and_env(6, rule, tab, tmp_path)
    assert np.abs(page_grid - env_grid).max() < 1e-4

    zero_rule = GrowingRule()
    zero_rule.record = Record("NCA/Regenerate-v0", {"state_noise": 0.01})
    open_page(tab, live(zero_rule), tmp_path)
    tab.evaluate("world.then((w) => w.step())")
    hidden = read_grid(tab)[4:]
    assert hidden[hidden != 0].std() == pytest.approx(0.01, rel=0.1)
    assert not hidden[:, 0, 0].any()


def test_goal_button_matches_env_set_goal(tab, tmp_path):
    targets = {"<b>one</b>": "gecko", "two": "starfish"}
    rule = randomize_rule(
        GrowingRule(9), "NCA/Morph-v0", **SMALL_ENV_KWARGS, target=targets, start="target", fire_rate=1
    )
    rule.input_channels = 2
    open_page(tab, live(rule), tmp_path)
    grids = []
    for name in targets:
        env = rule.record.make_env()
        env.reset(seed=0)
        env.unwrapped.set_goal(name)
        observation = env.step(np.zeros(env.action_space.shape))[0]
        tab.evaluate("(grid) => world.then((w) => w.reset(grid))", observation[:7].ravel().tolist())
        tab.get_by_role("button", name=name).click()
        tab.evaluate("world.then((w) => w.step())")
        grids.append(env.step(rule.predict(observation)[0])[0][:7])
        assert np.abs(read_grid(tab) - grids[-1]).max() < 1e-5
    assert np.abs(grids[0] - grids[1]).max() > 1e-3


def get_cell_position(tab, row, col):
    box = tab.locator("canvas").bounding_box()
    return box["x"] + (col + 0.5) * box["width"] / 32, box["y"] + (row + 0.5) * box["height"] / 32


def test_page_handles_mouse_and_buttons(tab, tmp_path):
    open_page(tab, live("regenerate-bptt"), tmp_path)
    intact_grid = read_grid(tab)
    assert intact_grid[3, 16, 16] > 0.5
    assert not intact_grid[:, :4, :4].any()
    tab.mouse.click(*get_cell_position(tab, 16, 16))
    damaged_grid = read_grid(tab)
    assert not damaged_grid[:, 15:18, 15:18].any()
    assert np.array_equal(damaged_grid[:, :12], intact_grid[:, :12])

    tab.mouse.click(*get_cell_position(tab, 1, 2))
    assert read_grid(tab)[:, 1, 2].tolist() == [0] * 3 + [1] * 13

    assert intact_grid[:, 9].any()
    tab.mouse.move(*get_cell_position(tab, 9, 0))
    tab.mouse.down()
    tab.mouse.move(*get_cell_position(tab, 9, 31))
    tab.mouse.up()
    assert not read_grid(tab)[:, 9].any()

    tab.click("#reset")
    assert np.array_equal(read_grid(tab), intact_grid)
    tab.click("#hidden")
    assert tab.get_attribute("canvas", "width") == str(4 * 33 - 1)
    tab.locator("#speed").fill("2")
    tab.click("#pause")
    tab.get_by_text("up to 240 steps a second").wait_for()
    tab.wait_for_function("() => !/Step \\d,/.test(document.getElementById('status').textContent)")
    assert read_grid(tab)[4:].any()


@pytest.fixture(scope="module")
def gecko_page():
    return live("regenerate-bptt")


def has_seed(tab, row, column):
    """Return whether the cell holds a newly planted seed."""
    return read_grid(tab)[:, row, column].tolist() == [0] * 3 + [1] * 13


def test_double_click_on_organism_equals_single_click(gecko_page, tab, tmp_path):
    open_page(tab, gecko_page, tmp_path)
    tab.mouse.click(*get_cell_position(tab, 16, 16))
    expected = read_grid(tab)
    open_page(tab, gecko_page, tmp_path)
    tab.mouse.dblclick(*get_cell_position(tab, 16, 16))
    np.testing.assert_array_equal(read_grid(tab), expected)


def test_double_click_on_empty_space_keeps_seed(gecko_page, tab, tmp_path):
    open_page(tab, gecko_page, tmp_path)
    tab.mouse.dblclick(*get_cell_position(tab, 1, 2))
    assert has_seed(tab, 1, 2)


@pytest.mark.parametrize(("radius", "elapsed_steps", "is_planted"), [(7, 0, False), (7, 200, True), (99, 0, True)])
def test_click_in_damage_plants_only_after_recovery_time_or_extinction(
    radius, elapsed_steps, is_planted, gecko_page, tab, tmp_path
):
    open_page(tab, gecko_page, tmp_path)
    tab.evaluate(f"world.then((w) => {{ w.wound(16, 16, {radius}); w.steps += {elapsed_steps}; }})")
    tab.mouse.click(*get_cell_position(tab, 16, 16))
    assert has_seed(tab, 16, 16) == is_planted


def test_click_beside_organism_plants_no_seed(gecko_page, tab, tmp_path):
    open_page(tab, gecko_page, tmp_path)
    column = int(np.flatnonzero(read_grid(tab)[3, 16] > 0.1)[0]) - 3
    assert not read_grid(tab)[:, 16, column].any()
    tab.mouse.click(*get_cell_position(tab, 16, column))
    assert not read_grid(tab)[:, 16, column].any()


def test_pattern_page_holds_last_step_then_restarts(browser, tmp_path):
    with browser.new_page() as tab:
        open_page(tab, live(randomize_rule(PatternRule(5), "NCA/Pattern-v0", channels=5)), tmp_path)
        tab.locator("#speed").fill("3")
        tab.evaluate(
            """() => world.then((w) => {
                const reset = w.reset.bind(w);
                window.stepsAtReset = [];
                w.reset = () => { stepsAtReset.push(w.steps); reset(); };
                window.statuses = new Set();
                const status = document.getElementById("status");
                new MutationObserver(() => statuses.add(status.textContent)).observe(status, { childList: true });
            })"""
        )
        tab.click("#pause")
        tab.wait_for_function("() => stepsAtReset.length > 0")
        assert tab.evaluate("stepsAtReset[0]") == 35
        assert "Step 35 of 35, the end of the episode." in tab.evaluate("[...statuses]")


def test_hidden_channel_labels_lie_on_their_tiles(gecko_page, tab, tmp_path):
    open_page(tab, gecko_page, tmp_path)
    labels = tab.locator("#tile-labels span")
    assert labels.count() == 0
    tab.click("#hidden")
    assert labels.all_inner_texts() == ["0–3", *map(str, range(4, 16))]
    assert tab.is_visible("#legend")

    canvas = tab.locator("canvas").bounding_box()
    tile_size = canvas["width"] / 4
    corners = labels.evaluate_all("(spans) => spans.map((span) => span.getBoundingClientRect()).map((r) => [r.y, r.x])")
    expected = [canvas["y"], canvas["x"]] + tile_size * np.array([divmod(index, 4) for index in range(13)])
    np.testing.assert_allclose(corners, expected, atol=1)


@pytest.mark.parametrize(("width", "height"), [(360, 640), (568, 260), (640, 360), (844, 390)])
def test_grid_and_buttons_fit_phone_viewport(width, height, gecko_page, browser, tmp_path):
    with browser.new_page(**PHONE | {"viewport": {"width": width, "height": height}}) as tab:
        open_page(tab, gecko_page, tmp_path)
        for selector in ("canvas", "#pause", "#hidden"):
            bounds = tab.locator(selector).bounding_box()
            assert bounds["x"] + bounds["width"] <= width
            assert bounds["y"] + bounds["height"] <= height
        assert tab.locator("canvas").bounding_box()["height"] > 0.85 * min(width, height)


def test_page_on_phone_handles_touch_without_network_requests(browser, tmp_path):
    tab = browser.new_page(**PHONE)
    requests, errors = [], []
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("console", lambda message: errors.append(message.text))
    tab.on("pageerror", errors.append)
    open_page(tab, live("regenerate-bptt"), tmp_path)
    assert tab.evaluate("document.documentElement.scrollWidth") <= 360

    tab.touchscreen.tap(*get_cell_position(tab, 16, 16))
    assert not read_grid(tab)[:, 16, 16].any()
    assert read_grid(tab)[:, 9].any()
    touch = tab.context.new_cdp_session(tab)
    for event_type, col in (("touchStart", 0), ("touchMove", 15), ("touchMove", 31), ("touchEnd", None)):
        points = [] if col is None else [dict(zip("xy", get_cell_position(tab, 9, col), strict=True))]
        touch.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})
    assert not read_grid(tab)[:, 9].any()
    assert requests == [(tmp_path / "page.html").as_uri()]
    assert not errors


def read_canvas(tab):
    pixels, width = tab.evaluate(
        """async () => {
            await new Promise(requestAnimationFrame);
            const canvas = document.getElementById("grid");
            return [[...canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data], canvas.width];
        }"""
    )
    return np.reshape(pixels, (-1, width, 4))[..., :3]


@pytest.mark.parametrize("name", ["regenerate-bptt", "pattern-ppo"])
def test_canvas_matches_env_frame(name, tab, tmp_path):
    open_page(tab, live(name), tmp_path)
    frame = GridEpisodes(read_record(name).make_env().unwrapped.task, [np.random.default_rng(0)]).frames()[0]
    assert np.abs(read_canvas(tab) - frame).max() <= 1


class Labels(Tint):
    color_mode = "auto"


@pytest.mark.parametrize("task", [Flood(), Tint(), Labels()])
def test_custom_task_page_matches_env_states_and_frame(task, tab, tmp_path):
    rule = randomize_rule(GrowingRule(task.shape[0] + task.input_channels, hidden=9), task.spec().id, task=task)
    rule.input_channels = task.input_channels
    rule.physics = task.physics
    page_grid, env_grid = step_page_and_env(6, rule, tab, tmp_path)
    assert np.abs(page_grid - env_grid).max() < 1e-5
    _, target, inputs = task.draw(np.random.default_rng(0))
    frame = task.render(env_grid[None], target[None], env_grid[None, :0] if inputs is None else inputs[None])[0]
    assert np.abs(read_canvas(tab) - frame).max() <= 3  # The page samples the color map at 255 values.


def test_pointer_paints_walls_and_moves_marker(tab, tmp_path):
    def drag(*cells):
        box = tab.locator("canvas").bounding_box()
        points = [(box["x"] + (x + 0.5) * box["width"] / 7, box["y"] + (y + 0.5) * box["height"] / 5) for y, x in cells]
        tab.mouse.move(*points[0])
        tab.mouse.down()
        tab.mouse.move(*points[-1])
        tab.mouse.up()

    def find_cells(color):
        return np.argwhere((read_canvas(tab) == color).all(-1)).tolist()

    open_page(tab, live(make_flood_rule(), env=Flood()), tmp_path)
    initial_walls = find_cells(WALL_COLOR)
    drag((1, 4), (1, 6))
    drag((4, 3))
    tab.evaluate("world.then((w) => { for (let i = 0; i < 40; i++) w.step(); })")
    walls = sorted([*initial_walls[:-1], [1, 4], [1, 5], [1, 6]])
    assert find_cells(WALL_COLOR) == walls
    assert np.argwhere(read_grid(tab)[0] < 0.9).tolist() == walls

    tab.get_by_text("Marker").click()
    drag((2, 1), (2, 3))
    assert find_cells(MARKER_COLOR) == [[2, 2]]
    tab.get_by_text("Damage").click()
    drag((0, 0))
    assert not read_grid(tab)[:, 0, 0].any()
    tab.click("#next")
    assert find_cells(WALL_COLOR) == initial_walls
    assert not read_grid(tab).any()


def test_page_escapes_title_and_notes(tab, tmp_path):
    text = '</title></script><img src=x onerror="document.body.remove()"> & $script "é"'
    page = live("regenerate-bptt", title=text, notes=text)
    open_page(tab, page, tmp_path)
    assert tab.title() == tab.inner_text("h1") == tab.inner_text("#notes") == text

    tab.goto("about:blank")
    tab.set_content(page._repr_html_())
    inner = tab.frame_locator("iframe")
    inner.get_by_text("steps a second").wait_for()
    assert inner.locator("h1").inner_text() == text
    assert not tab.locator("img").count() + inner.locator("img").count()


def test_report_embeds_page_only_for_supported_rule():
    kwargs = {"episodes": 1, "families": ["disc"], "probes": False, "progress": False}
    assert "<iframe" in evaluate("regenerate-bptt", **kwargs)._repr_html_()
    assert "<iframe" not in evaluate("do-nothing", env="NCA/Regenerate-v0", **kwargs)._repr_html_()


def test_page_without_env_uses_default_grid(tab, tmp_path):
    open_page(tab, live(GrowingRule(8)), tmp_path)
    assert read_grid(tab).shape == (8, 72, 72)
    assert read_grid(tab).sum() == 5


def test_export_unsupported_page_raises_and_writes_nothing(tmp_path):
    class CustomRule(GrowingRule):
        pass

    class CustomPhysics(GrowingPhysics):
        pass

    mismatched_rule = GrowingRule(20)
    mismatched_rule.record = dataclasses.replace(read_record("regenerate-bptt"))
    cases = [
        ("brainca-lander", {}, r"got BraiNCAPolicy.*\.onnx"),
        (CustomRule(), {}, "custom class CustomRule"),
        (GrowingRule(perception=lambda states, patches: sobel(states, patches)), {}, "built-in `perception`"),
        (GrowingRule(), {"env": gym.make("NCA/Grow-v0", physics=CustomPhysics)}, "got CustomPhysics"),
        (GrowingRule(), {"env": "CartPole-v1"}, "got CartPole-v1"),
        (GrowingRule(), {"env": "NCA/Regenerate3D-v0"}, "2-D grid, got a 3-D"),
        (mismatched_rule, {}, "env's 16, got 20"),
    ]
    for agent, kwargs, message in cases:
        with pytest.raises(ValueError, match=message):
            export(agent, tmp_path / "page.html", **kwargs)
    with pytest.raises(ValueError, match=r"'\.html'"):
        export("regenerate-bptt", tmp_path / "page.gif")
    assert not list(tmp_path.iterdir())
