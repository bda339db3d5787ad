"""The three dashboards. `python -m deploy.generate` writes them as JSON."""

import json
from typing import Any

from grafana_foundation_sdk.builders import dashboard, prometheus, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = model.DataSourceRef("prometheus", "${datasource}")
VLLM = "${prefix}"
REFUSED = 'status=~"4..", status!~"429|499"'
ENGINE, GROUP, RANK = "engine {{engine}}", "group {{group}}", "rank {{rank}} on {{node}}"


def now(metric: str, *matchers: str) -> str:
    """The metric's present value in the chosen job."""
    return metric + "{" + ", ".join(['job="$job"', *matchers]) + "}"


def rate(metric: str, *matchers: str) -> str:
    return f"rate({now(metric, *matchers)}[$__rate_interval])"


def total(by: str, expression: str) -> str:
    return f"sum by ({by}) ({expression})" if by else f"sum({expression})"


def quantiles(name: str) -> dict[str, str]:
    buckets = total("le", rate(f"{VLLM}{name}_bucket"))
    return {f"p{share}": f"histogram_quantile({share / 100}, {buckets})" for share in (50, 95, 99)}


def per_step(name: str) -> dict[str, str]:
    return {RANK: f"{rate(f'moray_rank_{name}_total')} / ({rate('moray_rank_steps_total')} > 0)"}


def graph(title: str, unit: str, queries: dict[str, str], description: str = "") -> timeseries.Panel:
    """`queries` are by legend."""
    panel = timeseries.Panel().title(title).description(description).datasource(SOURCE).unit(unit).min(0)
    for letter, (legend, query) in zip("ABC", queries.items(), strict=False):
        panel.with_target(prometheus.Dataquery().ref_id(letter).expr(query).legend_format(legend))
    return panel.span(8).height(8)


def heat_map() -> table.Panel:
    """Grafana's own heat map has time for one axis, so this is a table of coloured cells."""
    query = prometheus.Dataquery().ref_id("A").expr(f"max by (layer, experts) ({now('moray_expert_heat')})")
    order = [model.DataTransformerConfig("sortBy", options={"sort": [{"field": by}]}) for by in ("experts", "layer")]
    matrix = {"columnField": "experts", "rowField": "layer", "valueField": "Value"}
    cells = common.TableColoredBackgroundCellOptions(common.TableCellBackgroundDisplayMode.BASIC)
    return (
        table.Panel()
        .title("Expert load by layer")
        .description("In multiples of the layer's mean. Beyond 32 experts, a cell shows the busiest of a run.")
        .datasource(SOURCE)
        .with_target(query.instant().format(PromQueryFormat.TABLE))
        .transformations([*order, model.DataTransformerConfig("groupingToMatrix", options=matrix)])
        .override_by_field_type("number", [model.DynamicConfigValue("custom.cellOptions", cells)])
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.CONTINUOUS_BL_YL_RD))
        .min(0)
        .max(3)
        .decimals(1)
        .min_width(50)
        .span(24)
        .height(18)
    )


def serving() -> list[Any]:
    tokens = {kind: total("", rate(f"{VLLM}{kind}_tokens_total")) for kind in ("prompt", "generation")}
    held = {kind: total("", now(f"{VLLM}num_requests_{kind}")) for kind in ("running", "waiting")}
    hits, queries = (total("", rate(f"{VLLM}prefix_cache_{kind}_total")) for kind in ("hits", "queries"))
    ended = total("finished_reason", rate(f"{VLLM}request_success_total"))
    lengths = {
        kind: " / ".join(total("", rate(f"{VLLM}request_{kind}_tokens_{part}")) for part in ("sum", "count"))
        for kind in ("prompt", "generation")
    }
    accepted, drafts = (
        total("", rate(f"{VLLM}spec_decode_num_{kind}_total")) for kind in ("accepted_tokens", "drafts")
    )
    http = "moray_http_requests_total"
    kinds = {"failed (5xx)": 'status=~"5.."', "queue full (429)": 'status="429"', "refused (4xx)": REFUSED}
    errors = {legend: f"{total('', rate(http, status))} / {total('', rate(http))}" for legend, status in kinds.items()}
    statuses = total("handler, status", rate(http)) + " > 0"
    return [
        graph("HTTP requests", "reqps", {"{{handler}} {{status}}": statuses}, "499 means that the client left."),
        graph("Error rate", "percentunit", errors, "Of all requests. A stream that breaks off counts as failed."),
        graph("Requests ended", "reqps", {"{{finished_reason}}": ended}),
        graph("Tokens per second", "short", tokens),
        graph("Requests held", "short", held),
        graph("Time to first token", "s", quantiles("time_to_first_token_seconds")),
        graph("Time between tokens", "s", quantiles("inter_token_latency_seconds")),
        graph("Request time", "s", quantiles("e2e_request_latency_seconds")),
        graph("Queue time", "s", quantiles("request_queue_time_seconds")),
        graph("KV cache in use", "percentunit", {ENGINE: now(f"{VLLM}kv_cache_usage_perc")}),
        graph("Preemptions", "ops", {ENGINE: rate(f"{VLLM}num_preemptions_total")}),
        graph("Prefix cache hits", "percentunit", {"of prompt tokens": f"{hits} / {queries}"}),
        graph("Mean length", "short", lengths, "In tokens, of finished requests."),
        graph("Speculation", "short", {"tokens": f"1 + {accepted} / ({drafts} > 0)"}, "For each step with drafts."),
    ]


def experts() -> list[Any]:
    load = now("moray_eplb_rank_load")
    share = f"{load} / ignoring (rank) group_left sum without (rank) ({load})"
    moves = {f"{GROUP} {kind}": now(f"moray_eplb_{kind}_total") for kind in ("rebalances", "moves")}
    return [
        graph("Balance", "percentunit", {GROUP: now("moray_eplb_balance")}, "Mean over maximum rank load."),
        graph("Load per rank", "percentunit", {"rank {{rank}}": share}, "Its share of its group's routed tokens."),
        graph("Rebalances and moves", "short", moves, "Since the controller started."),
        heat_map(),
        graph("Weights moved", "Bps", {GROUP: rate("moray_eplb_bytes_total")}),
        graph("Migrating", "short", {GROUP: now("moray_eplb_migrating")}),
        graph("Migrations given up", "short", {GROUP + " {{reason}}": now("moray_eplb_failures_total")}),
    ]


def ranks() -> list[Any]:
    wait = per_step("peer_wait_seconds")[RANK]
    late = f"-({wait}) + on (instance, group) group_left max by (instance, group) ({wait})"
    moved = total("engine", now("moray_requests_moved_total"))
    return [
        graph("Step time", "s", per_step("step_seconds")),
        graph("Stragglers", "s", {RANK: late}, "How much later than its group's first rank it is ready for a step."),
        graph("All2all wait", "s", per_step("all2all_seconds"), "In dispatch and combine, for each step."),
        graph("Steps per second", "short", {GROUP: f"max by (group) ({rate('moray_rank_steps_total')})"}),
        graph("Steps in graphs", "percentunit", per_step("graph_steps"), "The share that replays CUDA graphs."),
        graph("Requests per rank", "short", {RANK: now("moray_rank_requests")}),
        graph("Groups by state", "short", {"{{state}}": total("state", now("moray_group_state"))}),
        graph("Ranks that serve", "short", {GROUP: now("moray_group_serving_ranks")}),
        graph("Recoveries", "short", {GROUP: now("moray_group_restarts_total")}, "Since the controller started."),
        graph("Time recovering", "s", {GROUP: now("moray_group_recovery_seconds_total")}),
        graph("Requests moved", "short", {ENGINE: moved}, "Taken from a lost rank, and continued on another."),
    ]


def build(name: str, panels: list[Any]) -> Any:
    def variable(label: str, query: str) -> dashboard.QueryVariable:
        found = dashboard.QueryVariable(label).datasource(SOURCE).query(query)
        return found.refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)

    board = dashboard.Dashboard(f"Moray {name}").uid(f"moray-{name}").tags(["moray"]).refresh("30s")
    board.time("now-1h", "now").tooltip(model.DashboardCursorSync.CROSSHAIR)
    board.with_variable(dashboard.DatasourceVariable("datasource").type("prometheus"))
    board.with_variable(variable("job", "label_values(moray_group_state, job)"))
    if name == "serving":  # finds --metrics-prefix
        names = variable("prefix", 'label_values({__name__=~".*request_success_total", job="$job"}, __name__)')
        board.with_variable(names.regex("/(.*)request_success_total/"))
    for number, panel in enumerate(panels, 1):
        board.with_panel(panel.id(number))
    return json.loads(JSONEncoder().encode(board.build()))


def dashboards() -> dict[str, Any]:
    return {make.__name__: build(make.__name__, make()) for make in (serving, experts, ranks)}
