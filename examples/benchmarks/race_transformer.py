"""A race to tuned AdamW's held-out loss on the example transformer.

The tuned settings are in race_transformer.json. Delete an entry to search for it again.
A stopped race resumes from race_transformer_runs.jsonl, which it removes at its end.
"""

import dataclasses
import functools
import json
import math
import statistics
from pathlib import Path

import harness
import race_trials as trials
from race_entrants import ABLATIONS, ENTRANTS, FRUGAL

EVERYONE = ENTRANTS | FRUGAL | ABLATIONS
SETTINGS = Path(__file__).with_name("race_transformer.json")
TUNING_SEED = 0
# What is tuned again for the long run, starting from the short run's settings.
RETUNED = "rate", "decay", "floor"


def arrival(loss, target, start, longest=15):
    """The tenths of AdamW's steps at which `loss(tenths)` falls to `target`, or NaN.

    Each length is a run of its own, with the whole schedule. Between two it is linear.
    """
    n = start
    while loss(n) > target:
        if (n := n + 1) > longest:
            return math.nan
    while n > 1 and loss(n - 1) <= target:
        n -= 1
    return n if n == 1 else n - (target - loss(n)) / (loss(n - 1) - loss(n))


def percent(share):
    return "never" if math.isnan(share) else f"{share:.0%}"


def spread(losses):
    return f"{statistics.mean(losses):.3f} ± {statistics.pstdev(losses):.3f}"


@dataclasses.dataclass
class Race:
    steps: int = 300  # AdamW's
    seeds: tuple[int, ...] = 1, 2, 3
    size: dict = dataclasses.field(default_factory=lambda: trials.SIZE)
    settings: Path = SETTINGS
    journal: Path = Path("race_transformer_runs.jsonl")

    def loss(self, name, settings, steps, seed):
        def train(name, *args):
            return trials.train(EVERYONE[name], *args, self.size)

        return trials.remembered(self.journal, train)(name, settings, steps, seed)

    def tuned(self, name, times=1):
        """The kept `settings` and `trials`, for a race so many times as long."""
        key, entrant = name if times == 1 else f"{name}, long", EVERYONE[name]
        if key not in json.loads(self.settings.read_text()):
            steps = round(times * self.steps * entrant.share)
            loss = functools.partial(self.loss, name, steps=steps, seed=TUNING_SEED)
            if times == 1:
                best, count = trials.search(loss, entrant.start, entrant.trials)
            else:
                start, count = self.tuned(name)["settings"], 6 if name == "AdamW" else 4
                best, count = trials.search(loss, start, count, RETUNED)
            kept = json.loads(self.settings.read_text())
            kept[key] = {"trials": count, "settings": best}
            lines = (f"  {json.dumps(k)}: {json.dumps(x)}" for k, x in kept.items())
            self.settings.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        return json.loads(self.settings.read_text())[key]

    def losses(self, name, tenths=None, times=1, tuned_as=None):
        """One for each seed. By default the run is as long as the entrant's trials."""
        share = EVERYONE[name].share if tenths is None else tenths / 10
        settings = self.tuned(tuned_as or name, times)["settings"]
        steps = round(times * self.steps * share)
        return [self.loss(name, settings, steps, seed) for seed in self.seeds]

    def share(self, name, times=1):
        """Of AdamW's steps, to reach the mean of its final losses."""
        if name == "AdamW":
            return 1.0

        def loss(tenths):
            return statistics.mean(self.losses(name, tenths, times))

        target = statistics.mean(self.losses("AdamW", times=times))
        return arrival(loss, target, round(10 * EVERYONE[name].share)) / 10

    def optimizers(self, names):
        return {
            name: trials.optimizer(
                EVERYONE[name], self.tuned(name)["settings"], self.steps
            )
            for name in names
        }


def show_race(race, names, rounds):
    shares = {name: race.share(name) for name in names}
    timed = trials.timed(race.optimizers(names), race.size, rounds)
    costs = {name: timed["AdamW"].speed_over(timed[name]) for name in names}
    rows = [
        [name, round(race.steps * ENTRANTS[name].share), spread(race.losses(name))]
        + [percent(shares[name]), costs[name], percent(shares[name] * costs[name])]
        for name in names
    ]
    harness.show(
        "The share of AdamW's steps, and of its seconds, to its final loss",
        ["optimizer", "run", "final loss", "steps", "time of a step", "seconds"],
        rows,
    )
    return min(shares, key=lambda name: (math.isnan(shares[name]), shares[name]))


def show_long(race, winner):
    rows = [
        [name, round(4 * race.steps * ENTRANTS[name].share)]
        + [spread(race.losses(name, times=4)), percent(race.share(name, 4))]
        for name in dict.fromkeys(["AdamW", winner])
    ]
    columns = ["optimizer", "run", "final loss", "steps"]
    harness.show("Four times as long", columns, rows)


def show_parts(race):
    whole, rows = race.losses("record"), []
    for name in ABLATIONS:
        losses = race.losses(name, tuned_as="record")
        gaps = [a - b for a, b in zip(losses, whole, strict=True)]
        rows.append([name, spread(losses), spread(gaps)])
    harness.show("What each part adds", ["recipe", "final loss", "rise"], rows)


def show_state(race, names):
    rows = [
        [name, spread(race.losses(name)), *trials.state_bytes(opt, race.size)]
        for name, opt in race.optimizers(names).items()
    ]
    columns = ["optimizer", "final loss", "bytes of state", "for the hidden matrices"]
    harness.show("Less state", columns, rows)


def show_settings(race):
    rows = [
        [name, x["trials"], ", ".join(f"{k}={v:g}" for k, v in x["settings"].items())]
        for name, x in json.loads(race.settings.read_text()).items()
    ]
    harness.show("The settings", ["optimizer", "trials", "settings"], rows)


def main(argv=None):
    if harness.is_quick(__doc__, argv):
        size = {"width": 8, "depth": 1, "heads": 1}
        race = Race(10, (1,), size, journal=Path("race_transformer_runs_quick.jsonl"))
        show_race(race, ["AdamW"], rounds=1)
        show_state(race, ["AdamW"])
    else:
        race = Race()
        show_long(race, show_race(race, ENTRANTS, rounds=61))
        show_parts(race)
        show_state(race, ["AdamW", *FRUGAL])
    show_settings(race)
    race.journal.unlink()


if __name__ == "__main__":
    main()
