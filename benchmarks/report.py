"""Turns a run's raw results into tables, and puts them between the markers of the pages.

Nothing here measures, so a run from another machine can be written out on this one.
"""

import math
import re
import statistics
from pathlib import Path

from .timing import EAGER, OTHER, OURS
from .workers import over_the_other

ROOT = Path(__file__).parents[1]
PAGES = ROOT / "README.md", ROOT / "docs/performance.md"
_HEADLINES = (
    "programs",
    "convolutional",
    "float32",
    "transformers",
    "half-transformers",
    "batch-1",
    "generate",
    "generate-int8",
    "onnx",
    "training",
    "training-transformers",
    "steps",
)
_PACKAGES = {EAGER: "PyTorch", "Inductor": "PyTorch", "The backend": "PyTorch"}


def _number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _markdown(heads, rows, left=2):
    """Of the columns on the `left`, those with no entry are left out."""
    kept = [at for at in range(len(heads)) if at >= left or any(row[at] for row in rows)]
    rule = "|" + "".join("---|" if at < left else "--:|" for at in kept)
    first, *rest = (f"| {' | '.join(cells[at] for at in kept)} |" for cells in (heads, *rows))
    return "\n".join([first, rule, *rest])


def fault(table, record):
    if "error" in record:
        return "failed"
    return None if record.get("difference", 0) <= table["tolerance"] else "wrong"


def _figures(table, record):
    """The median of each variant. Of an engine at fault, none."""
    return {} if fault(table, record) else {v: statistics.median(r) for v, r in record["rounds"].items()}


def speed_ups(table, records):
    """Of each of our variants, over the fastest variant of any peer.

    A peer at fault might have been the fastest, so its case cannot count as a win.
    """
    theirs = [time for peer in table["peers"] for time in _figures(table, records[peer]).values()]
    most = 1 if any(fault(table, records[peer]) for peer in table["peers"]) else math.inf
    ours = _figures(table, records[OURS]).values() if theirs else ()
    return [min(min(theirs) / time, most) for time in ours]


def _means(table):
    """A case that has one variant counts in the means of both."""
    found = [ratios for records in table["cases"].values() if (ratios := speed_ups(table, records))]
    columns = [[ratios[at] for ratios in found] for at in (0, -1)[: max(map(len, found), default=0)]]
    text = " / ".join(f"{statistics.geometric_mean(column):.2f}" for column in columns) or "none"
    return text + f" ({len(found)} of {len(table['inputs'])} cases)" * (len(found) < len(table["inputs"]))


def _losses(table):
    ratios = {case: max(speed_ups(table, records), default=0) for case, records in table["cases"].items()}
    worst_first = sorted((case for case in ratios if ratios[case] < 0.995), key=ratios.get)
    return [f"{case} ({f'{ratios[case]:.2f}' if ratios[case] else 'no result'})" for case in worst_first]


def _cases(table):
    return [
        (case, text, table["cases"][case]) for case, text in table["inputs"].items() if case in table["cases"]
    ]


def _race(table):
    rows = []
    for case, text, records in _cases(table):
        cells = [" / ".join(map(_number, _figures(table, records[OURS]).values()))]
        for peer in table["peers"]:
            cells.append(_number(min(times.values())) if (times := _figures(table, records[peer])) else "")
        cells = [
            fault(table, records[e]) or cell for e, cell in zip([OURS, *table["peers"]], cells, strict=True)
        ]
        rows.append([case, text, *cells, " / ".join(f"{ratio:.2f}" for ratio in speed_ups(table, records))])
    rows.append(["**Mean**", *[""] * (2 + len(table["peers"])), f"**{_means(table)}**"])
    return _markdown(["Case", "Input", f"{OURS}, ms", *table["peers"], "Speed-up"], rows)


def _list(table):
    rows, engines = [], [OURS, *table["peers"]]
    for case, text, records in _cases(table):
        figures, start = {engine: _figures(table, records[engine]) for engine in engines}, [case, text]
        for label in figures[OURS] or figures.get(EAGER) or [""]:
            cells = [
                _number(figures[e][label]) if label in figures[e] else fault(table, records[e])
                for e in engines
            ]
            rows.append([*start, label, *(cell or "" for cell in cells)])
            start = ["", ""]
    return _markdown(["Case", "Input", "Figure", *engines], rows, left=3)


def block(table):
    packages = dict.fromkeys(_PACKAGES.get(peer, peer) for peer in table["peers"])
    versions = ", ".join(
        f"{name} {table['versions'][name]}" for name in packages if name in table["versions"]
    )
    hardware = "described CPUs" if table["name"] == "many-cores" else table["hardware"]
    caption = "; ".join(filter(None, [f"{table['title']}, {table['dtype']}", hardware, versions]))
    if not table["is_race"]:
        return f"{caption}.\n\n{_list(table)}"
    if table["is_light"] and table["name"] not in _HEADLINES:  # these are long, so they are folded
        summary = (
            f"{table['title']}: {_means(table)}; slower in {len(_losses(table))} of {len(table['cases'])}"
        )
        return f"<details><summary>{summary}</summary>\n\n{caption}.\n\n{_race(table)}\n\n</details>"
    return f"{caption}.\n\n{_race(table)}"


def headline(tables):
    rows, chosen = [], [tables[name] for name in _HEADLINES if name in tables]
    for table in chosen:
        work = f"{table['title']} ({len(table['inputs'])}), {table['dtype']}"
        peers = ", ".join(table["peers"]).replace(EAGER, "eager PyTorch")
        rows.append([work, peers, ", ".join(_losses(table)) or "none", _means(table)])
    text = _markdown(
        [chosen[0]["hardware"], "Against the fastest of", "We lose on", "Speed-up"], rows, left=3
    )
    remarks, extras, sizes = [], [], tables.get("sizes", {"cases": {}})
    for case, _, records in _cases(sizes) if sizes["cases"] else ():
        ours, eager = (_figures(sizes, records[engine]) for engine in (OURS, EAGER))
        if case == "generate" and ours and eager:
            ratio = max(ours.values()) / max(eager.values())
            remarks.append(f"With its default cache, `generate` runs at {ratio:.2f} of eager's speed.")
        elif seen := ours.get("a seen size, ms"):
            extras.append(f"{ours['a new size, ms more']:.1f} ms to `{case}`'s {seen:.1f}")
    remarks += [f"A size that was never seen adds {', and '.join(extras)}."] * bool(extras)
    return f"{text}\n\n{' '.join(remarks)}".strip()


def comparison(tables):
    """With the other checkout. It goes into no page."""
    rows, slower = [], []
    for name, table in tables.items():
        for case, _, records in _cases(table):
            if OTHER in records:
                ratios, faults = over_the_other(records), [fault(table, records[e]) for e in (OURS, OTHER)]
                remark = " ".join(
                    f"{who} {f}" for who, f in zip(("this", "the other"), faults, strict=True) if f
                )
                rows.append([name, case, " / ".join(f"{ratio:.3f}" for ratio in ratios.values()), remark])
                slower += [f"{name}/{case}"] * (max(ratios.values(), default=0) > 1.03)
    text = _markdown(["Table", "Case", "Our time over the other checkout's", "Faults"], rows)
    return f"{text}\n\nMore than 3% slower: {' '.join(slower) or 'none'}" if rows else ""


def troubles(tables):
    lines, busy = [], []
    for name, table in tables.items():
        for case, _, records in _cases(table):
            busy += [f"{name}/{case}"] * records[OURS]["machine was busy"]
            for engine, record in records.items():
                if fault(table, record):
                    reason = (
                        record.get("error")
                        or f"differs from {table['peers'][0]} by {record['difference']:.1g}"
                    )
                    lines.append(f"{name}/{case}, {engine}: {reason}")
    return "\n".join(lines + [f"Other programs ran during: {' '.join(busy)}"] * bool(busy))


def draw_chart(tables, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2.8 * len(tables)), layout="constrained")
    for (axes,), table in zip(figure.subplots(len(tables), squeeze=False), tables, strict=True):
        engines, cases = [OURS, *table["peers"]], _cases(table)
        times = {
            e: [min(_figures(table, r[e]).values(), default=math.nan) for *_, r in cases] for e in engines
        }
        for i, engine in enumerate(engines):
            places = [at + (i + 0.5) * 0.8 / len(engines) - 0.4 for at in range(len(cases))]
            speeds = [eager / time for eager, time in zip(times[EAGER], times[engine], strict=True)]
            colour = str(0.95 - 0.18 * i) if i else "tab:blue"
            bars = axes.bar(places, speeds, 0.8 / len(engines), color=colour, label=engine)
            if engine == OURS:
                axes.bar_label(bars, fmt="%.1f")
        axes.set_xticks(range(len(cases)), [case for case, *_ in cases], fontsize="small")
        axes.set_ylabel("speed, with eager as 1")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), frameon=False, ncols=5, loc="outside upper center")
    figure.savefig(path, dpi=100)


def write_pages(device, tables):
    """A block lies between `<!-- DEVICE TABLE -->` and `<!-- end -->`. Other tables' blocks stay."""
    blocks = {name: block(table) for name, table in tables.items()}
    if {"convolutional", "transformers", "training"} <= tables.keys():
        blocks["headline"] = headline(tables)
        if device == "cpu":
            draw_chart([tables["convolutional"], tables["transformers"]], ROOT / "docs/speed.png")

    def filled(match):
        return f"{match[1]}\n\n{blocks[match[2]]}\n\n<!-- end -->" if match[2] in blocks else match[0]

    for page in PAGES:
        page.write_text(
            re.sub(rf"(<!-- {device} (\S+) -->).*?<!-- end -->", filled, page.read_text(), flags=re.S)
        )
