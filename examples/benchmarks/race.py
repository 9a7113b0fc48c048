"""`default_recipe`, with no tuning, against an AdamW that is tuned for each case.

AdamW's settings are in race_settings.json. Delete an entry to tune it again. A race
that is stopped resumes from race_runs.jsonl, which it removes at its end.
"""

import dataclasses
import json
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import jax

import eqopt
import harness
import race_runs as runs
from race_trials import remembered
from race_workloads import WORKLOADS

SETTINGS = Path(__file__).with_name("race_settings.json")
LENGTHS = 250, 2500
SEEDS = 4, 5, 6  # none of which had a part in tuning AdamW or in choosing the recipe
SHORTER = 0.75


class Case(NamedTuple):
    workload: str
    width: int
    steps: int

    def __str__(self):
        return f"{self.workload}, {self.width}, {self.steps}"


CASES = [
    Case(name, width, steps)
    for name, workload in WORKLOADS.items()
    for width in workload.widths
    for steps in LENGTHS
]


@dataclasses.dataclass
class Race:
    seeds: tuple[int, ...] = SEEDS
    journal: Path = Path("race_runs.jsonl")

    def results(self, entrant, case):
        """For each seed, the held-out loss and the seconds."""
        train = remembered(self.journal, run)
        return [train(entrant, *case, seed) for seed in self.seeds]

    def loss(self, entrant, case):
        return statistics.mean(loss for loss, _ in self.results(entrant, case))

    def seconds(self, entrant, case):
        """The median, which leaves out the run that compiles."""
        return statistics.median(seconds for _, seconds in self.results(entrant, case))


def tuned(case):
    """AdamW's `settings` for this case, and the number of `trials` that found them."""
    kept = json.loads(SETTINGS.read_text())
    if str(case) not in kept:
        kept[str(case)] = runs.tune(*case)
        lines = (f"  {json.dumps(k)}: {json.dumps(x)}" for k, x in kept.items())
        SETTINGS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return kept[str(case)]


def run(entrant, workload, width, steps, seed):
    if entrant == "AdamW":
        opt = runs.adamw(steps, **tuned(Case(workload, width, steps))["settings"])
    else:
        steps = int(SHORTER * steps) if entrant == "75% of the steps" else steps
        opt = eqopt.default_recipe(None if entrant == "no length" else steps)
    return runs.train(workload, width, opt, steps, seed)


def show_race(race, cases, rivals):
    def ratio(rival, case):
        return race.loss(rival, case) / race.loss("AdamW", case)

    rows = [
        [case, f"{race.loss('AdamW', case):.4g}"]
        + [f"{ratio(rival, case):.3f}" for rival in rivals]
        + [race.seconds(entrant, case) for entrant in ("AdamW", rivals[0])]
        for case in cases
    ]
    ratios = [[ratio(rival, case) for case in cases] for rival in rivals]
    rows.append(["median", "", *(f"{statistics.median(x):.3f}" for x in ratios)])
    wins = (f"{sum(r <= 1 for r in x)} of {len(x)}" for x in ratios)
    rows.append(["at or under AdamW", "", *wins])
    harness.show(
        "Tuned AdamW's held-out loss, and the recipe's over it",
        ["workload, width, steps", "AdamW", *rivals, "AdamW s", "recipe s"],
        rows,
    )


def show_seeds(race, cases, entrants):
    rows = [
        [case]
        + [" ".join(f"{x:.4g}" for x, _ in race.results(e, case)) for e in entrants]
        for case in cases
    ]
    harness.show("Every loss", ["workload, width, steps", *entrants], rows)


def show_settings(cases):
    rows = [[x, tuned(x)["trials"], *tuned(x)["settings"].values()] for x in cases]
    rows = [list(map(str, row)) for row in rows]
    columns = ["workload, width, steps", "trials", *runs.LADDERS]
    harness.show("AdamW's settings", columns, rows)


def cpu_seconds(opt, params, calls=4):
    """Of one update. `calls` spans a renewal of SOAP's bases, and follows the first."""
    step, grads = jax.jit(opt.step, donate_argnums=(1, 2)), harness.randomized(params)
    params = harness.randomized(params, seed=1)
    carry = jax.block_until_ready(step(grads, params, opt.init(params)))
    start = time.process_time()
    for _ in range(calls):
        carry = step(grads, *carry)
    jax.block_until_ready(carry)
    return (time.process_time() - start) / calls


def show_costs(width, depth, vocabulary):
    """The state for a whole transformer, and the time to update one of its blocks."""
    model = harness.shapes(width, depth, vocabulary)
    model["embed"] = {"embedding": model["embed"]}  # Flax's name for a table
    opts = {"AdamW": runs.adamw(1000, 0.001, **runs.START)}
    opts |= {"recipe": eqopt.default_recipe(1000), "no length": eqopt.default_recipe()}
    rows = []
    for name, opt in opts.items():
        state = jax.tree.leaves(jax.eval_shape(opt.init, model))
        size = sum(x.size * x.dtype.itemsize for x in state)
        seconds = "" if name == "no length" else cpu_seconds(opt, model["blocks"][0])
        rows.append([name, size / 1e9, size / harness.size(model), seconds])
    columns = ["optimizer", "GB of state", "bytes a parameter", "CPU s for a block"]
    harness.show(f"A transformer of width {width} and depth {depth}", columns, rows)


def main(argv=None):
    is_quick = harness.is_quick(__doc__, argv)
    race = Race((1,), Path("race_runs_quick.jsonl")) if is_quick else Race()
    cases = [Case("transformer", 32, 250)] if is_quick else CASES
    rivals = ["recipe", "75% of the steps"] + ([] if is_quick else ["no length"])
    show_race(race, cases, rivals)
    show_seeds(race, cases, ["AdamW", *rivals])
    show_settings(cases)
    if not is_quick:
        show_costs(*harness.GPT2_SMALL)
    race.journal.unlink()


if __name__ == "__main__":
    main()
