"""`simulate`: a workload on a virtual cluster."""

import argparse
from collections.abc import Sequence

import msgspec
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from wattshed.cli.output import check_outputs, note, print_json, write_result
from wattshed.cli.parsing import Parser, number
from wattshed.config.home import Home
from wattshed.config.jobs.options import GOALS
from wattshed.config.settings import Cost, read_settings
from wattshed.model.errors import BadInputError
from wattshed.model.text import counted
from wattshed.model.units import UNKNOWN, format_duration, parse_percent
from wattshed.model.workload import Simulated, Workload
from wattshed.report.statements import idle_draw_text, kwh
from wattshed.report.table import render_table
from wattshed.simulation.comparison import Purchase, Scene, best_of, terms_of, verdict
from wattshed.simulation.engine import POLICIES, simulate
from wattshed.simulation.scenario import Options
from wattshed.simulation.workloads import read_workload, without_added

_MOST_NOISE = 2.0


def configure(parser: Parser) -> None:
    parser.describe(
        _simulate,
        "wattshed simulate examples/lab.json --compare --html lab.html",
        "wattshed simulate examples/jobs.csv --cluster 2xA100,4xV100",
        "wattshed simulate history --since 30d --cluster +2xH100",
    )
    add, add_choice = parser.add, parser.add_choice
    add("workload", "WORKLOAD", 'JSON, a table, an sacct export, or "history"')
    parser.add_list("--cluster", "SPEC", "as in 4xA100,8xV100; after +, added to the workload's")
    parser.add_period("jobs submitted")
    add_choice("--policy", list(POLICIES), "who schedules (default: wattshed)", default="wattshed")
    add_choice("--goal", GOALS, "what to favour (default: balanced)", default="balanced")
    slowdown = "what power limits may cost (default: 10%)"
    add("--max-slowdown", "PERCENT", slowdown, parse_percent, default=0.1)
    parser.add_flag("--no-power-control", "keep the default power limits")
    noise = "the lognormal error in each estimate, as in 0.15"
    add("--noise", "SIGMA", noise, number(0, _MOST_NOISE), default=0.0)
    parser.add_flag("--learn", "know only what a live queue would")
    parser.add_seed("the noise and the search", default=0)
    parser.add_count("--iterations", 0, 10**9, "moves a plan; for hydra, nodes an ordering")
    parser.add_flag("--compare", "run the other policies too")
    parser.add_html()
    parser.add_json()


def _simulate(arguments: argparse.Namespace) -> None:
    if arguments.learn and arguments.noise:
        raise BadInputError("--learn starts from no estimates, so --noise has none to disturb.")
    if arguments.html:
        home = Home()
        check_outputs({"--html": arguments.html}, [arguments.workload, home.config, home.database])
    workload, assumptions = read_workload(
        arguments.workload, arguments.cluster, since_s=arguments.since, until_s=arguments.until
    )
    today = _today(workload, arguments.cluster, assumptions)
    cost = read_settings(Home().config).cost if arguments.html or today else Cost()
    for assumption in assumptions:
        note(f"assumed: {assumption}")
    usable = [name for name in POLICIES if name != "dnn-occu" or workload.pairs]
    others = [name for name in usable if name != arguments.policy] if arguments.compare else []
    tried = [_options(arguments, name) for name in (arguments.policy, *others)]
    results = [_run(workload, options) for options in tried]
    before = Scene(today, _run(today, tried[0])) if today else None
    purchase = Purchase(before, Scene(workload, results[0]), cost) if before else None
    terms = list(terms_of(workload, tried)) if others else []
    assumptions = [*terms, *assumptions]
    if arguments.html:
        from wattshed.simulation.page import simulation_page

        text = simulation_page(workload, results, assumptions, cost, arguments.goal, purchase)
        write_result(arguments.html, text)
    if arguments.json:
        policies = {result.policy: result.summary for result in results}
        extras = {"simulated": True, "assumptions": assumptions, "policies": policies}
        extras["before"] = before and before.result.summary
        extras["best"] = [each.policy for each in best_of(results, arguments.goal)[0]]
        print_json(msgspec.to_builtins(results[0]) | msgspec.to_builtins(extras))
        return
    print(f"{_heading(workload, results[0])}\n\n{_table(results)}")
    if others:
        print("", *verdict(results, arguments.goal), "", *terms, sep="\n")
    if purchase:
        print("", render_table(*purchase.cells()), "", *purchase.remarks(), sep="\n")


def _today(workload: Workload, cluster: str | None, assumptions: list[str]) -> Workload | None:
    try:
        return without_added(workload, cluster)
    except BadInputError as error:
        assumptions.append(f"Today cannot be shown beside this: {error}")
        return None


def _heading(workload: Workload, result: Simulated) -> str:
    size = f"{counted(len(workload.jobs), 'job')} on {counted(len(workload.devices), 'device')}"
    idle = idle_draw_text([device.idle_w is not None for device in workload.devices])
    energy = "" if result.summary.energy_j is None else f" Energy is the devices', {idle}."
    return f"Simulated: {size}.{energy}"


def _options(arguments: argparse.Namespace, policy: str) -> Options:
    return Options(
        policy,
        arguments.goal,
        arguments.max_slowdown,
        # The other policies keep the default limits, whatever they could learn.
        policy == "wattshed" and not arguments.no_power_control,
        arguments.noise,
        arguments.learn,
        arguments.seed,
        arguments.iterations if policy == arguments.policy else None,
        forecasts=arguments.json and policy == arguments.policy == "wattshed",
    )


def _run(workload: Workload, options: Options) -> Simulated:
    console = Console(stderr=True)
    columns = TextColumn(options.policy), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=len(workload.jobs))
        return simulate(workload, options, lambda: bar.advance(task))


def _table(results: Sequence[Simulated]) -> str:
    header = ("POLICY", "MISSED", "LATENESS", "MEAN TURNAROUND", "P99", "LAST END", "ENERGY")
    return render_table(header, list(map(_row, results)), right=header[1:])


def _row(result: Simulated) -> list[str]:
    each, energy = result.summary, UNKNOWN
    if each.energy_j is not None:
        energy = f"{kwh(each.energy_j):,.{2 if each.energy_j > 1e6 else 5}f} kWh"
    times_s = each.tardiness_s, each.mean_jct_s, each.p99_jct_s, each.makespan_s
    missed = f"{each.missed:,} of {each.deadlines:,}"
    return [result.policy, missed, *map(format_duration, times_s), energy]
