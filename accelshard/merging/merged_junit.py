"""The JUnit file of `accelshard merge`: a suite for each job and set of devices."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from xml.etree.ElementTree import Element

from accelshard.merging import junit
from accelshard.results.job import Job
from accelshard.results.journal import Problem
from accelshard.results.merged import Merged, MergedCase
from accelshard.results.merged_verdict import word_for
from accelshard.results.outcome import ERROR, Outcome
from accelshard.results.summary import LATER


def write(path: Path, merged: Merged, problems: list[Problem]) -> None:
    """Write the file. Whatever fails the merge is an error in it, so that it is red too."""
    groups: dict[tuple[Job, tuple[str, ...]], list[Element]] = defaultdict(list)
    for key in sorted(merged.cases):
        standing = merged.cases[key].standing
        groups[standing.session.job, standing.outcome.devices].append(_case(merged.cases[key]))
    suites = []
    for (job, devices), cases in groups.items():
        facts = {"host": job.header.host, "devices": ",".join(devices), "shard": job.header.shard}
        suites.append(suite := junit.suite_element(str(job), cases))
        suite.set("hostname", junit.legal(job.header.host))
        suite.insert(0, junit.properties(facts.items()))
    errors = [Outcome(test=key.test, result=ERROR, message="nobody ran it") for key in merged.unrun]
    for number, problem in enumerate(problems, 1):
        errors.append(Outcome(test=f"merge error {number}", result=ERROR, message=problem.text))
    if errors:
        suites.append(
            junit.suite_element("accelshard merge", [junit.case_element(o.test, o) for o in errors])
        )
    junit.write(path, suites)


def _case(case: MergedCase) -> Element:
    """Build a case's element. The schema gives it no properties, so its place is in its output."""
    standing, outcome = case.standing, case.standing.outcome
    lines = [f"accelshard: {'left out' if standing.left_out else 'ran'} on {standing.place}"]
    lines += [f"accelshard: {LATER}"] * (word_for(case) == LATER)
    output = "\n".join([*lines, outcome.output]).rstrip()
    element = junit.case_element(outcome.test, outcome.replace(output=output))
    for failure in case.earlier_failures:
        element.append(junit.flaky_failure(failure.outcome, f"on {failure.place}"))
    return element
