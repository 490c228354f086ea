"""What each command prints on stdout. The text is drawn from the very object that `--json` prints."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from rich.console import Console
from rich.table import Table
from rich.text import Text

from hotroute.tuning.engine import summary
from hotroute.tuning.report.profile import Limits

Facts: TypeAlias = Mapping[str, Any]
Part: TypeAlias = str | Text | Table

_UNWRAPPED = 1000
_NODES_SHOWN = 3
_CACHES = ("kernels", "timings")


def show(facts: Facts, render: Callable[[Facts], Iterable[Part]], as_json: bool) -> None:
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _UNWRAPPED
    for part in render(facts):
        with console.capture() as captured:
            console.print(part, soft_wrap=not isinstance(part, Table))
        print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def tuned(result: Facts) -> Iterator[Part]:
    titles = {"plan": "Saved", "report": "Report", "ep_context": "EPContext model"}
    files = [(title, result[key]) for key, title in titles.items() if result.get(key)]
    yield Text(summary.headline(result), "bold")
    yield _table([*summary.facts(result).items(), *summary.frontier(result).items(), *files])


def listed(plan: Facts) -> Iterator[Part]:
    yield from (route or "(default)" for route in plan["routes"])


def built(engine: Facts) -> Iterator[Part]:
    yield _table([*_overview(engine), ("Saved", engine["plan"])])


def picked(engine: Facts) -> Iterator[Part]:
    if not engine["passed"]:
        yield Text(f"This trial fails the accuracy gate: {printable(engine['complaint'])}", "bold")
    yield from built(engine)


def stripped(result: Facts) -> Iterator[Part]:
    yield f"Saved {printable(result['plan'])}: {result['bytes']:,} bytes, without weights"


def served(result: Facts) -> Iterator[Part]:
    yield f"Saved {printable(result['folder'])}: version {result['version']} of {result['name']}, on {result['device']}"
    if result["max_batch_size"]:
        yield f"Requests are joined into batches of up to {result['max_batch_size']} rows"
    else:
        yield f"Each request runs alone, because {printable(result['why_unbatched'])}"


def described(engine: Facts) -> Iterator[Part]:
    yield _table([*_overview(engine), ("Fingerprint", engine["fingerprint"])])
    fallbacks: dict[str, tuple[str, ...]] = {}
    for island in engine.get("islands", ()):
        share = f"{'' if island['timed'] else 'over '}{island['share']:.0%}" if "share" in island else ""
        for place, node in enumerate(island["nodes"]):
            fallbacks.setdefault(node["name"], (node["name"], node["op_type"], "" if place else share, node["reason"]))
    if fallbacks:
        yield ""
        yield _table(list(fallbacks.values()), ("On the CPU", "Operator", "Island's share of a run", "Why"))
    if assumed := engine.get("assumed"):
        yield ""
        yield _table([(", ".join(assumed),)], ("Assumed to fit float16; build with --inputs to measure them",))
    if engine["steps"]:
        rows = [
            (number, step["kind"], step["precision"], step["tactic"], _some(step["nodes"]))
            for number, step in enumerate(engine["steps"])
        ]
        yield ""
        yield _table(rows, ("Step", "Kind", "Precision", "Tactic", "ONNX nodes"))


def ran(result: Facts) -> Iterator[Part]:
    saved = ("Saved", result["file"] or "nothing; give -o out.npz to keep the outputs")
    yield _table([*(("Output", _tensor(tensor)) for tensor in result["outputs"]), saved])


def benched(figures: Facts) -> Iterator[Part]:
    yield Text(f"{figures['median_ms']:.4g} ms per run on {figures['device']}", "bold")
    yield _table(
        [
            ("10% to 90%", f"{figures['p10_ms']:.4g} to {figures['p90_ms']:.4g} ms, over {figures['runs']} runs"),
            ("Whole call", f"{figures['call_ms']:.4g} ms, with input checks and copies"),
            ("Inputs", ", ".join(f"{name} {shape}" for name, shape in figures["shapes"].items())),
            ("Route", figures["route"] or "(default)"),
        ]
    )
    if "profile" in figures:
        yield from _profiled(figures["profile"])


def checked(result: Facts) -> Iterator[Part]:
    def loss(value: float | None) -> str:
        return "not finite" if value is None else f"{value:.2e}"

    verdict = "The plan passes" if result["passed"] else f"The plan fails: {printable(result['complaint'])}"
    yield Text(verdict, "bold")
    rows = [("Gate", f"{result['metric']} under {result['threshold']:.3g}")]
    rows += [("Loss", f"{loss(value)}  {name}") for name, value in result["losses"].items()]
    if found := result["departure"]:
        outcome = "passes" if found["passes_with_rule"] else "still fails; check that plan for the next layer"
        rows += [
            ("First layer off", f"{_some(found['nodes'])}, whose output has loss {loss(found['loss'])}"),
            ("Try the route", found["route"]),
            ("With it", f"the loss is {loss(found['loss_with_rule'])}, which {outcome}"),
        ]
    elif not result["passed"] and result["losses"]:
        rows.append(
            ("First layer off", "none stands out: the loss builds up gradually, or arises in rounding the outputs")
        )
    yield _table(rows)


def verified(result: Facts) -> Iterator[Part]:
    yield f"{result['plan']} is intact."


def knobs(database: Facts) -> Iterator[Part]:
    rows = [(knob["allowed_values"], knob["default_value"], knob["help"]) for knob in database["tuner_options"]]
    yield _table(rows, ("Knob", "Default", "Effect"))


def diagnosed(found: Facts) -> Iterator[Part]:
    devices = [(name, "yes" if one["usable"] else "no", one["detail"]) for name, one in found["devices"].items()]
    yield _table(devices, ("Device", "Usable", ""))
    yield ""
    packages = [(name, version or "not installed") for name, version in found["packages"].items()]
    yield _table([*((key, found[key]) for key in ("hotroute", "python", "system", "cache")), *packages])


def cached(found: Facts) -> Iterator[Part]:
    def size(nbytes: int) -> str:
        return f"{nbytes / 2**20:,.1f} MiB"

    rows = [(name.title(), f"{found[name]['entries']:,} in {size(found[name]['bytes'])}") for name in _CACHES]
    yield _table([("Folder", found["folder"]), *rows, ("Limit", size(found["limit_bytes"]))])


def _profiled(profile: Facts) -> Iterator[Part]:
    steps = profile["steps"]
    total = sum(step["ms"] for step in steps)
    by_kind = {kind: [s["ms"] for s in steps if s["kind"] == kind] for kind in {step["kind"] for step in steps}}

    def time(ms: float) -> tuple[str, str]:
        return f"{1e3 * ms:8.1f}", f"{ms / (total or 1):6.1%}"

    def reached(step: Facts) -> str:
        return f"{step['share_of_limit']:4.0%} of {step['limit']}" if step["limit"] else ""

    rows = [
        (number, *time(step["ms"]), reached(step), step["kind"], step["tactic"], _some(step["nodes"]))
        for number, step in enumerate(steps)
    ]
    sums = [(kind, len(times), *time(sum(times))) for kind, times in sorted(by_kind.items(), key=lambda k: -sum(k[1]))]
    yield ""
    yield _table(rows, ("Step", "      µs", " Share", "Reaches", "Kind", "Tactic", "ONNX nodes"))
    yield ""
    yield _table([*sums, ("all", len(steps), *time(total))], ("Kind", "Steps", "      µs", " Share"))
    yield ""
    yield f"The limits are those of the {Limits(**profile['limits'])}"


def _overview(engine: Facts) -> Iterator[tuple[str, str]]:
    yield "Device", " ".join(filter(None, [engine["device"], engine.get("target")]))
    yield "Route", engine["route"] or "(default)"
    yield from (("Not as asked", f"-{knob}: {why}") for knob, why in engine["overrides"].items())
    if engine.get("stripped"):
        yield "Weights", "stripped; it runs after a refit"
    if "provider" in engine:
        yield "Provider", f"{engine['provider']}, threads: {engine['threads']}"
    if engine.get("quantized"):
        yield "In int8", f"{_some(engine['quantized'])}, with {engine['ranges']} ranges"
    yield from (("Input", _tensor(tensor)) for tensor in engine["inputs"])
    yield from (("Output", _tensor(tensor)) for tensor in engine["outputs"])
    if kinds := Counter(step["kind"] for step in engine["steps"]):
        yield "Launches", f"{kinds.total()}: " + ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
    if engine["fallback"]:
        yield "On the CPU", _some(engine["fallback"])


def _tensor(tensor: Facts) -> str:
    sizes = ["..."] if tensor["shape"] is None else ["?" if size is None else str(size) for size in tensor["shape"]]
    return f"{tensor['name']}  {tensor['dtype']}[{', '.join(sizes)}]"


def _some(names: Sequence[object]) -> str:
    rest = len(names) - _NODES_SHOWN
    return ", ".join(map(str, names[:_NODES_SHOWN])) + (f" and {rest} more" if rest > 0 else "")


def _table(rows: Sequence[Sequence[object]], titles: Sequence[str] = ()) -> Table:
    table = Table(box=None, show_header=bool(titles), pad_edge=False)
    for position, title in enumerate(titles or ("", "")):
        table.add_column(title, style="" if position else "cyan", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    return table


def printable(text: str) -> str:
    """Names come from the model, and must not be able to send a terminal escape codes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
