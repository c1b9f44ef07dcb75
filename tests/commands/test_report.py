import csv
import html
import json
import re
import shlex
import shutil
from xml.etree import ElementTree

import pytest
from made_up import made_up, save
from support import ROOT, git, run_here

from adapterbench.commands.report.leaderboards import gather
from adapterbench.schema.generation import Quality

HOSTILE = '=1+1</td></svg><script>document.title="taken"</script><img src=//127.0.0.1:9/x>{{7*7}}'


@pytest.fixture
def stored(suite, shared):
    """Results of every kind, with a history."""
    shutil.copytree(shared("stored", store_results), suite, dirs_exist_ok=True)


@pytest.fixture
def page_of_stored(stored, shared, cli):
    """The address of their report."""
    folder = shared("page", lambda folder: cli("report", "-o", folder / "report.html"))
    return (folder / "report.html").as_uri()


def store_results(suite):
    git(suite, "init", "--initial-branch=main")
    save(suite / "results", made_up("lora--b", 3))
    git(suite, "add", "-A")
    git(suite, "commit", "-m", "Start")
    save(
        suite / "results",
        made_up("lora--b", 9, 2, rank=64),
        made_up("lora--a", 100, rank=4),
        made_up("ia3--c", 20, rank=16),
        made_up(HOSTILE, 50, prompt="Hi"),
        made_up("lora--elsewhere", 1, cpu=HOSTILE, prompt=HOSTILE),
        made_up("lora--bigger", 1, model_id="other/model"),
        made_up("lora--broken", error=HOSTILE),
        *(
            made_up(
                f"s-{r}-{b}", r / b, sweep=("s", {"adapter.r": r, "batch_size": b}), batch_size=b
            )
            for r in (64, 8, 16)
            for b in (1, 2)
        ),
    )
    git(suite, "add", "-A")
    git(suite, "commit", "-m", "Measure")
    (suite / "results/damaged.json").write_text('{"run_info": ')
    old = {"run_info": {"status": "success"}}
    old["generation_info"] = {"overall": {"inference_overhead_pct": -8.5}}
    (suite / "results/unversioned.json").write_text(json.dumps(old))


def test_only_like_results_are_ranked_together(stored):
    board = gather(["results"])
    assert [[entry.name for entry in group.entries] for group in board.groups] == [
        ["lora--b", "ia3--c", HOSTILE, "lora--a"],
        ["lora--bigger"],
        ["lora--elsewhere"],
    ]
    [curve] = board.sweeps
    assert [entry.name for entry in curve.entries][:3] == ["s-8-1", "s-8-2", "s-16-1"]
    [[history]] = board.histories.values()
    costs = [round(entry.result.headline["adapter"].overhead_pct) for entry in history.entries]
    assert (costs, all(entry.commit for entry in history.entries)) == ([3, 9], True)
    assert [entry.name for entry in (*board.unranked, *board.failed)] == [
        *("unversioned", "lora--broken")
    ]


def test_the_page_in_a_browser(stored, cli, suite, browser):
    run = cli("report", "--output", "page.html")
    assert (run.code, "results/damaged.json" in run.err) == (0, True)
    page, requests, errors = browser.new_page(offline=True), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", errors.append)
    page.goto(address := (suite / "page.html").as_uri())
    board = page.locator("#group-1 table.board")

    def names():
        return board.locator("tbody tr:visible td:first-child a").all_inner_texts()

    assert names() == ["lora--b", "ia3--c", HOSTILE, "lora--a"]
    board.get_by_role("button", name="Parameters").click()
    assert names() == ["lora--a", HOSTILE, "ia3--c", "lora--b"]
    board.get_by_role("button", name="Unmerged").click()
    board.get_by_role("button", name="Unmerged").press("Enter")
    assert names() == ["lora--a", HOSTILE, "ia3--c", "lora--b"]
    board.get_by_role("button", name="Experiment").click()
    assert names()[1:] == ["ia3--c", "lora--a", "lora--b"]
    page.get_by_label("Filter").fill("LORA/b")
    assert (names(), page.locator("output").inner_text()) == (["lora--b"], "2 of 13")
    assert [page.locator(f"#group-{n}").is_visible() for n in (2, 3)] == [True, False]
    page.get_by_label("Filter").fill("")
    assert len(names()) == 4

    counts = [page.locator(f"#{part} svg").count() for part in ("group-1", "sweeps", "history")]
    assert counts == [3, 1, 1]
    assert page.locator("#group-1 .wide svg title", has_text="lora--a, unmerged: +").count() == 1
    assert page.locator("#failed li").inner_text() == f"lora--broken: {HOSTILE}"
    assert page.locator("blockquote", has_text=HOSTILE).count() > 0
    assert "damaged.json" in page.locator("#skipped").inner_text()
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)
    assert (page.title(), requests, errors) == ("What adapters cost at inference", [address], [])
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def on_a_gpu(result, extra):
    hardware, arms = result.run_info.hardware, result.generation_info.arms
    hardware.device, hardware.accelerator_type, hardware.num_accelerators = "cuda", "Test GPU", 1
    arms["base"].peak_accelerator_memory_mb = 6000 - 3 * extra
    arms["adapter"].peak_accelerator_memory_mb = 6000 - 2 * extra
    return result


@pytest.mark.parametrize("width", [400, 1400])
def test_a_reader_gets_from_a_row_to_its_config_and_command(cli, suite, browser, width):
    flagged, plain = made_up("xlora--llama-default", 90), made_up("prefix_tuning--llama-default", 3)
    flagged.run_info.warnings = ["It timed 5 of 9 prompts."]
    plain.generation_info.quality = {"adapter": Quality(top1_agreement=0.038)}
    gpus = [on_a_gpu(made_up(f"lora--gpu-{extra}", extra), extra) for extra in (96, 12)]
    save("results", flagged, plain, made_up("lora--large", rank=200), *gpus)
    cli("report")
    page = browser.new_page(offline=True, viewport={"width": width, "height": 800})
    page.goto((suite / "report.html").as_uri())
    assert "prefix_tuning--llama-default has the least" in page.locator(".finding").inner_text()
    cpu, gpu = (page.locator(f"#group-{n} table.board") for n in (1, 2))
    assert "Top-1" not in cpu.inner_text()
    assert cpu.locator("td:last-child").all_inner_texts() == ["none seen", "+200", "none seen"]
    gpu.get_by_role("button", name="GPU memory over base").click()
    assert gpu.locator("td:last-child").all_inner_texts() == ["+12", "+96"]

    page.get_by_label("Filter").fill("x-lora")
    row = page.locator("tr[data-search]:visible")
    assert "1 warning" in row.inner_text()
    overhead = row.locator("td").nth(1).bounding_box()
    assert overhead["x"] + overhead["width"] <= width
    row.get_by_role("link").click()
    panel = page.locator(".panel:visible")
    assert panel.locator("code").inner_text() == "adapterbench experiments/lora/llama-r8"
    for words in ("It timed 5 of 9 prompts.", "r: 8", "longer than the base", "Peak RAM MiB"):
        assert words in panel.inner_text()
    assert "HuggingFaceTB/SmolLM2-135M on Test CPU, 2 threads" in panel.inner_text()
    page.keyboard.press("Escape")
    panel.wait_for(state="detached")
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_picks_filter_and_order_travel_in_the_address(page_of_stored, browser):
    page = browser.new_page(offline=True)
    page.goto(page_of_stored)
    for name in ("lora--a", HOSTILE):
        page.get_by_label(f"Pick {name}", exact=True).check()
    for _ in range(2):
        page.locator("#group-1").get_by_role("button", name="Parameters").click()
    page.get_by_label("Filter").fill("lora--")
    page.get_by_role("link", name="See 2 side by side").click()

    sent = browser.new_page(offline=True)
    sent.goto(page.url)
    assert sent.locator("#picked th").all_inner_texts() == ["", HOSTILE, "lora--a"]
    rows = sent.locator("#picked tbody tr").all_inner_texts()
    assert ("Parameters\t8,000\t4,000" in rows, rows[-1]) == (True, "r\t8\t4")
    assert sent.get_by_label("Filter").input_value() == "lora--"
    assert sent.locator("#group-1 tr:visible a").all_inner_texts()[0] == "lora--b"
    assert not sent.locator("#picked .warning").is_visible()
    sent.get_by_label("Pick lora--bigger").check()
    assert sent.locator("#picked .warning").is_visible()
    sent.get_by_role("button", name="Clear").click()
    assert (
        sent.locator("#picked").is_visible(),
        "pick" in sent.url.partition("?")[2].partition("#")[0],
    ) == (False, False)


def test_a_filter_keeps_charts_and_links_and_says_when_nothing_matches(page_of_stored, browser):
    page = browser.new_page(offline=True)
    page.goto(page_of_stored)
    page.get_by_label("Filter").fill("ia3")
    chart = page.locator("#group-1 .wide svg")
    assert (chart.is_visible(), chart.locator("path.faint").count()) == (True, 3)
    page.get_by_label("Filter").fill("nothing like it")
    assert page.locator("#no-match").is_visible()
    page.get_by_role("link", name="Sweeps").click()
    assert (page.locator("#sweeps").is_visible(), page.locator("#no-match").is_visible()) == (
        True,
        False,
    )


def test_the_keyboard_stays_in_a_panel_and_comes_back(page_of_stored, browser):
    page = browser.new_page(offline=True)
    page.goto(page_of_stored)
    page.locator("#group-1").get_by_role("link", name="ia3--c").press("Enter")
    address = page.url
    for key in ["Tab"] * 5 + ["Shift+Tab"] * 5:
        page.keyboard.press(key)
        assert page.evaluate("document.activeElement.closest('.panel')?.ariaLabel") == "ia3--c"
    page.keyboard.press("Escape")
    page.wait_for_url(lambda url: "#" not in url)
    assert page.evaluate("document.activeElement.textContent") == "ia3--c"
    (sent := browser.new_page(offline=True)).goto(address)
    assert sent.locator(".panel:visible h2").inner_text() == "ia3--c"


def test_the_headline_ranks_no_overlapping_intervals_and_a_config_keeps_zeros(cli, suite):
    zero = made_up("c", 50)
    zero.run_info.peft_config |= {"lora_alpha": 0, "use_dora": False}
    zero.generation_info.quality = {"adapter": Quality(perplexity=12.3)}
    save("results", made_up("a", 5), made_up("b", 5.4), zero)
    cli("report")
    page = (suite / "report.html").read_text()
    for words in ("and 1 other have the least", "c has the most", "lora_alpha: 0\nuse_dora: false"):
        assert words in page
    assert "Perplexity" not in page


@pytest.mark.replayed
def test_the_command_of_a_panel_measures_it_again(experiment, cli, suite):
    [first] = cli(experiment(), "--set=max_new_tokens=3", "--json").json()["results"]
    cli("report", "temporary_results")
    [command] = re.findall("<code>(.*?)</code>", (suite / "report.html").read_text())
    [again] = cli(*shlex.split(html.unescape(command))[1:], "--json").json()["results"]
    assert again["run_info"]["fingerprint"] == first["run_info"]["fingerprint"]


def test_studies_have_sections_and_stay_off_the_leaderboard(experiment, cli, suite, browser):
    folder = experiment(adapter_counts=[1, 2], prompts={HOSTILE: ["Hi there"]})
    for command in ("run", "explain", "serving"):
        result = run_here(folder, command)
        if found := result.explanation:
            found.total.by_module_type[HOSTILE] = found.total.attributed
            found.phases["decode"].by_module_type[HOSTILE] = found.total.attributed
        result.save()
    [group] = gather(["temporary_results"]).groups
    assert [entry.name for entry in group.entries] == ["lora--tiny"]
    for name in ("r.html", "r.md", "r.csv"):
        assert cli("report", "temporary_results", "-o", name, "--json").json()["results"] == 3
    page, errors = browser.new_page(offline=True), []
    page.on("console", lambda message: errors.append(message.text))
    page.goto((suite / "r.html").as_uri())
    assert [page.locator(f"#study-{n} svg").count() for n in (1, 2)] == [3, 2]
    assert HOSTILE in page.locator("#study-1 table").first.inner_text()
    assert (page.locator("script").count(), page.locator("img").count(), errors) == (1, 0, [])
    page.locator("#group-1").get_by_role("link", name="lora--tiny").click()
    page.locator(".panel:visible").get_by_role("link", name="Serving many").click()
    assert "a run of its own" in page.locator(":target").inner_text()
    text = (suite / "r.md").read_text()
    assert "| not attributed |" in text and "| Adapters loaded | 1 | 2 |" in text
    assert "lora--tiny.serving" in (suite / "r.csv").read_text()


def test_markdown_csv_and_svg(stored, cli, suite):
    for name in ("r.md", "r.csv", "r.svg"):
        assert cli("report", "results", "-o", name, "--json").json()["results"] == 14
    text = (suite / "r.md").read_text()
    assert (text.count(HOSTILE), HOSTILE in re.sub("`[^`]+`", "", text)) == (5, False)
    for words in ("## Sweep of s over adapter.r, batch_size", "## History", "damaged.json"):
        assert words in text
    with (suite / "r.csv").open(newline="") as file:
        rows = {row["experiment"]: row for row in csv.DictReader(file)}
    assert rows[f"'{HOSTILE}"]["group"] == rows["lora--a"]["group"] != rows["lora--bigger"]["group"]
    assert (rows["unversioned"]["overhead_pct"], rows["unversioned"]["group"]) == ("-8.5", "")
    assert rows["lora--broken"]["error"] == f"'{HOSTILE}"
    drawing = ElementTree.parse(suite / "r.svg").getroot()
    assert "ia3--c" in drawing.itertext()
    assert "lora--elsewhere" not in drawing.itertext()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "report.pdf"], ".html, .md, .csv or .svg"),
        (["reslts"], 'Did you mean "results"'),
        (["results/damaged.json"], "no finished result"),
        (["-o", "results/damaged.json/r.md"], "cannot be written"),
    ],
)
def test_bad_input(stored, cli, arguments, message):
    run = cli("report", *arguments)
    assert (run.code, message in run.err) == (2, True), run.err


@pytest.mark.slow
def test_the_tracked_results_make_a_page(cli, suite):
    assert cli("report", ROOT / "results").code == 0
    page = (suite / "report.html").read_text()
    assert [file.stem for file in ROOT.glob("results/*.json") if file.stem not in page] == []
    assert str(ROOT) not in page
    cli("report", ROOT / "results", "-o", "r.md")
    longest_comment_on_github = 65_536
    assert len((suite / "r.md").read_text()) < longest_comment_on_github


def test_a_name_that_xml_forbids_is_still_drawn(cli, suite):
    save("results", made_up("a\uffff"), made_up("b\ufffe", 9))
    assert cli("report", "-o", "r.svg").code == cli("report").code == 0
    assert "a?" in ElementTree.parse(suite / "r.svg").getroot().itertext()


def test_each_loss_and_each_figure_says_whose_it_is(experiment, cli, suite):
    folder = experiment(use_4bit=True, arms=["unquantized"], prompts_file=None, dataset="d.jsonl")
    (folder / "adapter_config.json").unlink()
    (folder / "d.jsonl").write_text('{"prompt": "Tide:", "completion": " up"}')
    (result := run_here(folder)).save()
    cli("report", "temporary_results", "-o", "r.md")
    table = [line for line in (suite / "r.md").read_text().splitlines() if line.startswith("|")]
    row = dict(zip(table[0].split(" | "), table[2].split(" | "), strict=True))
    assert row["Further figures of"] == "unquantized"
    for arm, quality in result.generation_info.quality.items():
        assert row[f"Answer loss, {arm}"] == f"{quality.answer_loss:.3f}"


@pytest.mark.replayed
def test_a_trained_adapter_shows_what_it_bought(labellers, scoring, cli, suite):
    [result] = cli(labellers / "worse", *scoring, "--json").json()["results"]
    cli("report", result["path"], "-o", "r.html")
    page, scores = (suite / "r.html").read_text(), result["generation_info"]["quality"]["adapter"]
    assert "Exact match" in page and f">{scores['exact_match']:.1%}<" in page
    assert f">{scores['answer_loss']:.4f}<" in page and "is untrained" not in page
