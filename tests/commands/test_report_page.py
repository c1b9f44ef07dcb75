"""The report as its reader meets it: what it ranks, and how it behaves in a browser."""

import html
import re
import shlex

import pytest
from made_up import made_up, save
from support import run_here

from adapterbench.commands.repeating import repeatable
from adapterbench.commands.report.leaderboards import gather
from adapterbench.schema.generation import Quality, StepCounts
from adapterbench.schema.result import EngineInfo
from adapterbench.schema.sections import EstimatedOverhead
from adapterbench.stats.estimate import Estimate
from benchmarks.planted_peft import LORA_LAYER, commit_each, copy_peft, scaling_the_update


def counted(name, overhead, operators, merged=None):
    """A result whose adapter has this overhead, give or take 2, and runs so many operators."""
    result = made_up(name, overhead)
    arms = result.generation_info.arms

    def arm(value, operators, **facts):
        figures = dict(EstimatedOverhead.from_estimate(Estimate(value, 1.0, 50)))
        facts["counts"] = {"decode": StepCounts(operators=operators)}
        return arms["adapter"].model_copy(update=figures | facts)

    arms["base"].counts = {"decode": StepCounts(operators=100)}
    arms["adapter"] = arm(overhead, operators)
    if merged is not None:
        arms["merged"] = arm(merged, 100, variant_of="adapter")
    return result


@pytest.fixture
def opened(cli, suite, browser):
    def open_page(*paths, width=400):
        assert cli("report", *paths).code == 0
        page = browser.new_page(offline=True, viewport={"width": width, "height": 700})
        page.on("pageerror", lambda error: pytest.fail(str(error)))
        page.goto((suite / "report.html").as_uri())
        return page

    return open_page


def test_equal_work_shares_a_figure_unless_its_times_clearly_differ():
    equal = [counted("lora", 5, 120), counted("pissa", 8, 120), counted("slow", 30, 120)]
    [group] = gather([save("results", *equal, counted("other", 6, 130))]).groups
    shown = {entry.name: group.leading(entry) for entry in group.entries}
    assert [(name, each.overhead.value) for name, each in shown.items()] == [
        *[("other", 6), ("lora", 6.5), ("pissa", 6.5), ("slow", 30)]
    ]
    assert [each.equal_to for each in shown.values()] == [(), ["pissa"], ["lora"], ()]


@pytest.mark.parametrize(("others", "is_as_the_base"), [(0, False), (30, True)])
def test_a_large_chart_allows_for_its_number_of_merged_models(others, is_as_the_base):
    rest = [counted(f"other-{n}", 50, 200 + n, merged=0) for n in range(others)]
    [group] = gather([save("results", counted("lucky", 5, 120, merged=-3.8), *rest)]).groups
    assert group.shown["lucky"]["merged"].is_as_the_base is is_as_the_base


def test_a_gain_by_chance_leads_no_sort_and_warnings_stay_side_by_side(opened):
    lucky = counted("lucky", 9, 120, merged=-2.5)
    lucky.run_info.warnings = ["The machine was busy."]
    save("results", counted("plain", 5, 130, merged=0.2), lucky)
    page = opened()
    page.get_by_role("button", name="Merged", exact=True).click()
    cells = page.locator("#group-1 .board tbody td:nth-child(3)")
    assert cells.all_inner_texts() == ["as the base"] * 2
    page.get_by_label("Pick lucky").check()
    assert "The machine was busy." in page.locator("#picked").inner_text()


def test_the_keyboard_scrolls_a_panels_table_and_sees_what_it_is_on(opened):
    save("results", made_up("a"), made_up("b", 9))
    page = opened()
    page.locator("#group-1").get_by_role("link", name="a", exact=True).press("Enter")
    scrolled = 0
    for key in ["Tab"] * 7 + ["Shift+Tab"] * 7:
        page.keyboard.press(key)
        focused = page.locator(":focus")
        if "scroll" not in (focused.get_attribute("class") or ""):
            continue
        header = page.locator(".panel[open] header").bounding_box()
        box = focused.bounding_box()
        assert box["y"] + box["height"] > header["y"] + header["height"]
        if focused.evaluate("table => table.scrollWidth > table.clientWidth"):
            page.keyboard.press("ArrowRight")
            page.wait_for_timeout(200)
            scrolled += focused.evaluate("table => table.scrollLeft > 0")
    assert scrolled


def test_back_closes_a_panel_and_the_address_keeps_the_picks(opened):
    save("results", made_up("a"), made_up("b", 9))
    page = opened(width=1400)
    page.get_by_label("Pick a").check()
    page.get_by_role("link", name="See 1 side by side").click()
    page.get_by_label("Pick b").check()
    page.locator("#group-1").get_by_role("link", name="b", exact=True).click()
    page.go_back()
    page.locator(".panel[open]").wait_for(state="detached")
    page.go_forward()
    assert page.locator(".panel[open] h2").inner_text() == "b"
    page.go_back()
    page.go_back()
    page.wait_for_url(lambda url: "#" not in url and url.count("pick=") == 2)
    assert page.locator("#picked th").all_inner_texts() == ["", "a", "b"]


def test_a_ticked_row_stays_where_it_is(opened):
    save("results", *(made_up(f"r{n}", n) for n in range(3)))
    page = opened()
    for name in ("r2", "r0"):
        box = page.get_by_label(f"Pick {name}")
        box.scroll_into_view_if_needed()
        before = box.bounding_box()
        box.check()
        assert box.bounding_box() == before


def test_the_filter_finds_engines_and_tasks_and_a_local_model_has_a_name(opened):
    served, speech = made_up("a", engine="llama.cpp"), made_up("b", task="speech-to-text")
    save("results", served, speech, made_up("lora--moe", model_id="base"))
    page = opened()
    assert "The model of lora--moe on" in " ".join(page.locator("main h2").all_inner_texts())
    for query, name in (("llama.cpp", "a"), ("speech", "b")):
        page.get_by_label("Filter").fill(query)
        assert page.locator("main tr:visible td:first-child a").all_inner_texts() == [name]


def test_a_servers_marks_and_flags_are_shown_and_a_warning_stands_once(cli, suite):
    results = [made_up(name, engine="vllm") for name in "ab"]
    for result in results:
        result.run_info.warnings = ["The same words."]
        result.meta_info.adapter_weights = "trained"
        result.meta_info.engine = EngineInfo(name="vllm", flags=["--max-lora-rank", "8"])
        result.generation_info.quality = {"adapter": Quality(exact_match=0.875)}
    save("results", *results)
    cli("report", "-o", "r.md")
    cli("report")
    text, page = ((suite / name).read_text() for name in ("r.md", "report.html"))
    assert (text.count("87.5%"), text.count("The same words.")) == (4, 1)
    assert "--max-lora-rank 8" in page
    assert "two such times need not differ by the overhead" in page


def test_a_study_leads_with_its_finding_and_a_link_to_it_takes_the_focus(experiment, opened):
    folder = experiment(adapter_counts=[1, 2], prompts={"short": ["Hi there"]})
    run_here(folder).save()
    run_here(folder, "serving").save()
    explained = run_here(folder, "explain")
    explained.explanation.total.verdict = "slower"
    decode = explained.explanation.phases["decode"]
    decode.overhead_pct, decode.bound, decode.largest_rebuilt = 900, "arithmetic", [64, 64]
    decode.extra_per_step.rebuilt_bytes = 229 * 2**20
    explained.save()
    page = opened("temporary_results")
    findings = " ".join(page.locator(".study .lead").all_inner_texts())
    assert "Each decode step rebuilds 229 MiB of weights." in findings
    assert re.search(r"Mixing \d in one batch costs [+-]", findings)
    page.locator("#group-1").get_by_role("link", name="lora--tiny").press("Enter")
    page.locator(".panel[open]").get_by_role("link", name="Serving many").press("Enter")
    page.locator("#study-2:focus").wait_for()


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "{good} --longer 3",
        "{good} {worse} --longer 2 --force",
        "ship {good} --form merged --memory 9",
        "compare {good} {worse} --answers-only",
        "verify {good} --against {model}",
        "explain {good}",
        "serving {good} --adapters 1,2",
        "training {good} --set sequence_length=8",
        "fit {good} --memory 9",
        "versions {good} --old {peft}@HEAD~1 --new {peft} --threshold 50",
        "bisect {good} --repo {peft} --good HEAD~1 --bad HEAD --by output",
    ],
)
def test_the_command_of_each_kind_of_panel_measures_it_again(
    labellers, tiny_model, scoring, cli, suite, words
):
    places = {"good": labellers / "good", "worse": labellers / "worse", "model": tiny_model}
    if "{peft}" in words:
        places["peft"] = copy_peft(suite / "checkout")
        commit_each(places["peft"], [{LORA_LAYER: scaling_the_update(1.5)}])

    def commands():
        assert cli("report", "temporary_results").code == 0
        found = re.findall("<code>(.*?)</code>", (suite / "report.html").read_text())
        return sorted(shlex.split(html.unescape(command))[1:] for command in found)

    def stored():
        results = (entry.result.run_info for entry in gather(["temporary_results"]).entries)
        return {run.experiment_name: (run.fingerprint, run.longer) for run in results}

    cli(*words.format(**places).split(), *scoring, "--set=answer_samples=8")
    before, shown = stored(), commands()
    assert before
    for file in (suite / "temporary_results").iterdir():
        file.unlink()
    for command in shown:
        cli(*command)
    assert stored() == before


def test_a_saved_command_holds_no_key_and_writes_nowhere():
    given = ["ship", "x", "--json", "--write=out", "--endpoint", "http://me:pw@host:1/v1?key=k"]
    given += ["--vllm-args=--hf-token secret --max-num-seqs 4", "--set=seed=1"]
    kept = " ".join(repeatable(given))
    assert kept.startswith("ship x --endpoint http://host:1/v1 --vllm-args --hf-token ")
    assert (kept.endswith("--max-num-seqs 4 --set seed=1"), "secret" in kept) == (True, False)
