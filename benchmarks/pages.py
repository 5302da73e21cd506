"""From results to Markdown: every table for this folder's page, and a few for the manual's."""

from .measure import OURS, figure

MARKER = "<!-- figures -->\n"
_NOT_RIVALS = (
    "Compared with",
    "the other",
    "a plain copy",
    "with view",
    "the first call",
    "sample",
)
# The manual's name for it, its section, the start of its row's name, and its unit.
_WORKLOADS = [
    ("Add a prioritized row", "prioritized", "add", "µs"),
    ("Add 64 of them", "prioritized", "extend", "µs"),
    ("Sample 256, and update their priorities", "prioritized", "prioritized sample", "µs"),
    ("Sample 256 uniformly", "vector", "sample", "µs"),
    ("Sample 32 image rows", "image", "sample", "µs"),
    ("Sample 256 with hindsight goals", "goals", "hindsight=, episodes of 50, as arrays", "µs"),
    ("Fill a rollout, and go through its minibatches", "rollouts", "minibatches of 256", "µs"),
    ("Sample 64 point clouds", "any_length", "sample(64), 4,096", "µs"),
    ("A robot's batch, from raw images", "robot_batches", "Raw images", "ms"),
    ("A robot's batch, from JPEG", "robot_batches", "JPEG at", "ms"),
    ("Pull a 135M-parameter model's weights", "large_weights", "pull", "ms"),
    ("Rows through a queue", "queues", "Vector", "a second"),
    ("Groups of tokens through a queue", "groups", "A capacity of 128", "a second"),
    ("Actions from a linear policy, 2 workers of 16", "inference", "linear policy, 2", "a second"),
    ("Actions from a CNN, 8 workers of 1", "inference", "cnn policy, 8", "a second"),
    ("Sample 256 across two Ray nodes", "shards", "sample", "µs"),
]


def _markdown(lines, texts):
    """The first line has the headings. `texts` are those of the columns that have no figures."""
    rule = ["---" if heading in texts else "---:" for heading in lines[0]]
    return "".join(f"| {' | '.join(line)} |\n" for line in (lines[0], rule, *lines[1:]))


def _cell(value):
    return value if isinstance(value, str) else figure(value)


def table(section):
    columns = list(dict.fromkeys(key for row in section["rows"] for key in row["values"]))
    noted = any(row["notes"] for row in section["rows"])
    lines = [["", *columns, *["Ratio"] * noted]]
    for row in section["rows"]:
        cells = [_cell(row["values"].get(key, "")) for key in columns]
        lines.append([row["name"], *cells, *["; ".join(row["notes"])] * noted])
    return f"### {section['title']}\n\n" + _markdown(lines, ("", "Compared with", "Ratio"))


def tables(machine, results):
    return "\n".join([machine + "\n", *map(table, results.values())])


def _beside_the_fastest(results):
    lines = [["", OURS, "The fastest rival", "Its figure", "Our speed over its"]]
    for name, section, start, unit in _WORKLOADS:
        rows = results[section]["rows"]
        values = next(r["values"] for r in rows if r["name"].lower().startswith(start.lower()))
        rivals = {key: value for key, value in values.items() if key not in (OURS, *_NOT_RIVALS)}
        is_rate = unit == "a second"
        rival = (max if is_rate else min)(rivals, key=rivals.get)
        ratio = (values[OURS] / rivals[rival]) ** (1 if is_rate else -1)
        ours, theirs = (f"{figure(values[key])} {unit}" for key in (OURS, rival))
        lines.append([name, ours, rival, theirs, figure(ratio)])
    return _markdown(lines, ("", "The fastest rival"))


def _replace(page, parts):
    """Each part goes between two markers."""
    pieces = page.read_text().split(MARKER)
    pieces[1::2] = parts
    page.write_text(MARKER.join(pieces))


def publish(machine, results, root):
    in_the_manual = [table(results[name]) for name in ("end_to_end", "pong")]
    parts = ["\n".join([machine + "\n", *in_the_manual]), _beside_the_fastest(results)]
    _replace(root / "docs" / "performance.md", parts)
    others = {name: each for name, each in results.items() if name not in ("end_to_end", "pong")}
    _replace(root / "benchmarks" / "README.md", [tables(machine, others)])
