"""Writes gpu-check.md and gpu-check.json."""

import collections
import json
from dataclasses import asdict

from tests.gpu.check import lineup, targets
from tests.gpu.check.findings import Outcome, Setting

ON_THE_FAKES = (
    "**No GPU was used.** What ran, ran on the CPU fakes of CUDA and NCCL, so there are no figures. "
    "The programs for a GPU were at most compiled and linked."
)
PREFACES = {"gpu": [], "fake": [ON_THE_FAKES], "none": ["**Nothing was checked**, since torch did not load."]}
METHOD = (
    "Microseconds for each call, in bf16: the median over replays of a CUDA graph of many calls, on the slowest rank. "
    "Sums have a residual and an RMS norm. Each contender's values were checked first. A dash means not timed."
)
TITLES = {
    Setting.GPUS: "All-reduce on {ranks} GPUs",
    Setting.EPILOGUE: "The epilogue alone",
    Setting.STREAMS: "Our kernel, with {ranks} ranks as streams on one GPU",
    Setting.PROCESSES: "All-reduce, with {ranks} ranks as processes on one GPU",
} | {setting: f"Decode {setting}" for setting in lineup.ATTENTION_HEADS}
CAVEATS = {
    Setting.GPUS: "Our fused all-reduce is the product's path, and names the algorithm that the size rule chose.",
    Setting.EPILOGUE: "The copies move as many bytes as the epilogue. Small sizes stay in the L2 cache, for all alike.",
    Setting.STREAMS: "**A shared GPU: these show launch cost only**, and nothing of a link or of the size rule.",
    Setting.PROCESSES: "**A shared GPU: these show launch cost only**, most of it from switching between processes. "
    "They cannot be compared with those of streams.",
} | dict.fromkeys(
    lineup.ATTENTION_HEADS,
    "Only ours also normalizes, rotates and writes the new token. The copies move as many bytes as the cache has. "
    "The calls go round up to 32 layers' caches, so only small sizes stay in the L2 cache, for all alike.",
)


def summary(findings):
    return ", ".join(f"{findings.count(outcome)} {outcome}" for outcome in Outcome)


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    cells = [[" ".join(str(cell).split()).replace("|", r"\|") for cell in line] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def code(text):
    return f"````\n{text}\n````"


def describe_gpu(gpu):
    memory = f"{gpu['memory_bytes'] >> 30} GiB, {gpu['l2_bytes'] >> 20} MiB of L2"
    return f"{gpu['name']} (SM {gpu['architecture']}, {gpu['multiprocessors']} multiprocessors, {memory})"


def machine_section(machine):
    gpus = collections.Counter(map(describe_gpu, machine.gpus))
    facts = {
        "GPUs": "; ".join(f"{count} x {gpu}" for gpu, count in gpus.items()) or "none used",
        "Driver": machine.driver,
        "Host": machine.host,
        "Python": machine.python,
        "torch": machine.torch,
        "NCCL": ".".join(map(str, machine.nccl)),
        "nvcc": machine.nvcc,
    }
    yield "## Machine"
    yield table(["Part", "Found"], [fact for fact in facts.items() if fact[1]])
    if machine.topology:
        yield code(machine.topology)


def cell(figure):
    if figure is None:
        return "-"
    if figure.setting in lineup.ATTENTION_HEADS:
        moved = lineup.attention_bytes(figure.setting, figure.tokens, figure.width)
        return f"{figure.microseconds:.2f} ({moved / figure.microseconds / 1000:.0f} GB/s)"
    if figure.tokens == lineup.BANDWIDTH_TOKENS and figure.setting == Setting.EPILOGUE:
        gigabytes_per_second = lineup.epilogue_bytes(figure.tokens, figure.width) / figure.microseconds / 1000
        # torch's two kernels move more bytes than that.
        if figure.contender != lineup.ADD_AND_NORM:
            return f"{figure.microseconds:.2f} ({gigabytes_per_second:.0f} GB/s)"
    return f"{figure.microseconds:.2f}" + (f" ({figure.route})" if figure.route else "")


def figures_table(figures):
    contenders = list(dict.fromkeys(figure.contender for figure in figures))
    found = {(figure.width, figure.tokens, figure.contender): figure for figure in figures}
    sizes = sorted({(figure.width, figure.tokens) for figure in figures})
    rows = [[*size, *(cell(found.get((*size, contender))) for contender in contenders)] for size in sizes]
    header = ["Positions", "Batch"] if figures[0].setting in lineup.ATTENTION_HEADS else ["Width", "Tokens"]
    return table([*header, *contenders], rows)


def figures_section(figures):
    yield from ("## Figures", METHOD)
    for setting, title in TITLES.items():
        for ranks in sorted({figure.ranks for figure in figures if figure.setting == setting}):
            chosen = [figure for figure in figures if (figure.setting, figure.ranks) == (setting, ranks)]
            yield from (f"### {title.format(ranks=ranks)}", CAVEATS[setting])
            for is_variant in (False, True):
                if part := [figure for figure in chosen if (figure.contender in lineup.VARIANTS) == is_variant]:
                    yield figures_table(part)


def checks_section(results):
    order = [Outcome.FAILED, Outcome.NOT_RUN, Outcome.FALLBACK, Outcome.SKIPPED, Outcome.PASSED]
    results = sorted(results, key=lambda result: order.index(result.outcome))
    yield "## Checks"
    yield "A fallback gave right values, but not by the path to be checked. The logs are in `build/gpu-check/jobs`."
    yield table(["Check", "Outcome", "Note"], [(f"`{each.name}`", each.outcome, each.reason) for each in results])
    for result in results:
        if result.output:
            yield from (f"### The last output of `{result.name}`", code(result.output))


def write(folder, machine, findings):
    """Returns the targets."""
    figures = findings.figures if machine.gpus else []
    device = "gpu" if machine.gpus else "fake" if machine.torch else "none"
    judged = targets.judge(machine, figures)
    blocks = [
        "# GPU check",
        *PREFACES[device],
        f"Checks: {summary(findings)}.",
        *machine_section(machine),
        "## Targets",
        table(["Target", "Verdict", "Evidence"], [asdict(target).values() for target in judged]),
        *(figures_section(figures) if figures else []),
        *checks_section(findings.results),
    ]
    data = {
        "device": device,
        "machine": asdict(machine),
        "counts": {outcome: findings.count(outcome) for outcome in Outcome},
        "targets": [asdict(target) for target in judged],
        "figures": [
            asdict(figure) | {"launch_cost_only": figure.setting in (Setting.STREAMS, Setting.PROCESSES)}
            for figure in figures
        ],
        "checks": [asdict(result) for result in findings.results],
    }
    (folder / "gpu-check.md").write_text("\n\n".join(blocks) + "\n", encoding="utf-8")
    (folder / "gpu-check.json").write_text(json.dumps(data, indent=2) + "\n", encoding="utf-8")
    return judged
