"""Running the steps of the example workflows."""

import yaml

from support.machine import ROOT


def steps(name):
    """A workflow's scripts, but for the one that installs accelshard."""
    [job] = yaml.safe_load((ROOT / "examples/workflows" / name).read_text())["jobs"].values()
    scripts = [step for step in job["steps"] if "run" in step]
    return [step["run"] for step in scripts if step.get("name") != "Install accelshard"]


def run_steps(machine, name):
    """Gives each step's result, once it has succeeded."""
    results = []
    for script in steps(name):
        results.append(result := machine.call("bash", "-ec", script))
        assert result.returncode == 0, result.stdout + result.stderr
    return results
