"""`accelshard plan bazel test`: the plan, with where each test's need came from."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial

from accelshard.base.run_folder import run_folder
from accelshard.bazel.driver.cancel import cancellable
from accelshard.bazel.driver.client import Client
from accelshard.bazel.driver.fit import SERIAL_TAGS, Fitter, Requirements, is_about_hardware
from accelshard.bazel.driver.plan import Plan
from accelshard.bazel.driver.survey import take_survey
from accelshard.bazel.driver.targets import require_loaded
from accelshard.bazel.host import Host
from accelshard.needs.tags import macro_need
from accelshard.results.forecast import DEFAULT, Forecast, as_typed, rule_name, source_of


def forecast(host: Host, arguments: list[str], environ: dict[str, str]) -> list[Forecast]:
    with cancellable(), run_folder() as folder:
        client = Client(host.settings.bazel, arguments, environ, folder)
        survey = take_survey(host, client)
        require_loaded(client, survey.request)
        return list(forecasts_of(survey.host, survey.plan))


def forecasts_of(host: Host, plan: Plan) -> Iterator[Forecast]:
    """Give the tests in the order in which they would start, and then those that are left out."""
    fitter = Fitter(host)
    source, need_of = cache(partial(_source, host, fitter)), cache(fitter.need_of)
    for step in plan.steps:
        label = step.target.label
        yield Forecast(
            name=label,
            source=source(plan.requirements[label]),
            seconds=max(step.seconds.values(), default=0.0),
            peak=max(step.peaks.values(), default=0),
        ).on(step.ticket, host.devices)
    for misfit, labels in plan.left_out.items():
        for label in labels:
            named = Forecast(name=label, source=source(plan.requirements[label]))
            yield named.left_out(misfit, need_of(plan.requirements[label]), max(host.width, 2))


def _source(host: Host, fitter: Fitter, requirements: Requirements) -> str:
    if fitter.is_hidden(requirements):
        return "its env, which hides every device"
    env = requirements.variable
    macro, runs = macro_need(requirements.tags), fitter.runs_need(requirements)
    layers = [
        (f"accelerator_test({as_typed(macro)})", macro),
        (f"its env ({as_typed(env)})", env),
        (f"the run's variables ({as_typed(runs)})", runs),
    ]
    if macro.over(env) != env.over(macro):  # a macro around ours did that
        layers[:2] = layers[1::-1]
    for rule in reversed(requirements.rules):
        layers.append((rule_name(host.rules.path, rule.targets, rule.need), rule.need))
    sources = [source_of(layers)]
    tags = [tag for tag in requirements.tags if tag in SERIAL_TAGS]
    if all(need.gpus is None for _, need in layers):
        tags += filter(is_about_hardware, requirements.tags)
    if tags:
        sources.append(f"{'tags' if tags[1:] else 'tag'} {' '.join(tags)}")
    return ", ".join(each for each in sources if each != DEFAULT) or DEFAULT
