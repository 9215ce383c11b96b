"""What has been measured so far, and what it says about each target."""

import statistics
from dataclasses import dataclass, field
from typing import Any

from benchmarks.plan import Case, Target


@dataclass
class Results:
    scale: float
    runs: dict[Case, list[list[Any]]] = field(default_factory=dict)  # by run, then by step
    ratios: dict[tuple[Case, Case], list[float]] = field(default_factory=dict)
    problems: dict[Case, str] = field(default_factory=dict)

    def pair(self, one: Case, other: Case) -> None:
        """Note that the latest runs of these two were back to back."""
        ratio = self.figures(one)[-1] / self.figures(other)[-1]
        self.ratios.setdefault((one, other), []).append(ratio)
        self.ratios.setdefault((other, one), []).append(1 / ratio)

    def has(self, case: Case) -> bool:
        return case in self.runs and case not in self.problems

    def problem(self, target: Target) -> str | None:
        return next((self.problems[case] for case in target.cases if case in self.problems), None)

    def figures(self, case: Case, figure: str = "rate") -> list[float]:
        return [steps[-1][figure] for steps in self.runs[case]]

    def rival(self, target: Target) -> Case:
        """The fastest of the cases that the target is against."""
        return min(target.against, key=lambda c: statistics.median(self.ratios[target.case, c]))

    def values(self, target: Target) -> list[float]:
        """A ratio for each pair of runs, or a figure for each run."""
        if target.against:
            return self.ratios[target.case, self.rival(target)]
        return self.figures(target.case, target.figure)

    def undecided(self, target: Target) -> bool:
        """Whether its runs fell on both sides of its bound."""
        return not self.problem(target) and len(set(map(target.met_by, self.values(target)))) > 1
