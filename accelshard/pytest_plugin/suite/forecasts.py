"""`accelshard plan pytest`: what each case would get, by the registry that a run would fill."""

from __future__ import annotations

from collections.abc import Iterator

import pytest

from accelshard.needs import UNSTATED, Need
from accelshard.pool import Pool
from accelshard.pool.fit import Misfit
from accelshard.pool.placement import widest
from accelshard.pytest_driver.suite_settings import SuiteSettings
from accelshard.pytest_plugin import outputs
from accelshard.pytest_plugin.cases.requirements import JAX_MARKER, OUR_MARKER, Requirements
from accelshard.pytest_plugin.reporting import reported
from accelshard.pytest_plugin.suite.collecting import Collector, WorkerInput
from accelshard.pytest_plugin.suite.collection import Collection, node_id_of
from accelshard.pytest_plugin.suite.registry import Registry
from accelshard.pytest_plugin.suite.run import Run
from accelshard.results.estimates import Estimates
from accelshard.results.forecast import DEFAULT, Forecast, as_typed, rule_name, source_of
from accelshard.results.outcome import CPU
from accelshard.wrapper.settings import Settings


class Forecasting:
    def __init__(
        self,
        config: pytest.Config,
        suite: SuiteSettings,
        settings: Settings,
        pool: Pool,
        need: Need,
    ) -> None:
        """Forecast the cases that this process collects, with a lease for `need`."""
        self._given, self._settings, self._need = (suite, settings, pool), settings, need
        config.known_args_namespace.cov_source = None  # or pytest-cov would erase its data

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        outputs.turn_off(config)
        self._collector = Collector(config, WorkerInput.of(config, self._settings))
        config.pluginmanager.register(self._collector)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        config = session.config
        with reported():
            run = Run(config, *self._given)
            collection = self._collector.describe(session.items)
            run.journaling.add(*_forecasts_of(run, collection, self._need))
        session.items.clear()  # or pytest would list them too


def _forecasts_of(run: Run, collection: Collection, collected_with: Need) -> Iterator[Forecast]:
    settings, groups, registry = run.settings, run.groups, Registry(run)
    registry.enter(collection, groups.for_collection(collected_with), is_final=True)
    estimates = Estimates.load(run.estimates)
    for case in sorted(registry.cases.values(), key=lambda case: case.place):
        name, required = node_id_of(case.name), case.collected.requirements
        own = groups.for_case(required)
        forecast = Forecast(name=name, source=_source(required, settings))
        if isinstance(own, Misfit):
            need, fewest = required.need(settings.rules.case_needs, settings.need())
            yield forecast.left_out(own, need, max(widest(groups.devices), fewest))
            continue
        if case.group.base is not own:
            forecast = forecast.replace(source=f"{forecast.source}, raised for cases tied to it")
        forecast = forecast.on(case.group.ticket, case.group.candidates)
        peak = estimates.peaks(name, forecast.archs or [CPU]).get("", 0)
        yield forecast.replace(seconds=float(case.estimate or 0), peak=peak)


def _source(required: Requirements, settings: Settings) -> str:
    marker, rules = Need.decode(required.marker or ""), settings.rules
    layers = []
    if required.marker is not None:
        # A bare marker states nothing, and yet it insists on a device.
        stated = Need(gpus=1) if marker == UNSTATED and not required.is_sized_by_rule else marker
        layers.append((f"marker {OUR_MARKER}({as_typed(marker)})", stated))
    for rule in (rules.case_needs[number] for number in reversed(required.needs)):
        layers.append((rule_name(rules.path, rule.cases + rule.markers, rule.need), rule.need))
    if required.is_multi:
        layers.append((f"marker {JAX_MARKER}", Need(gpus=2)))
    runs = settings.option.over(settings.variable)
    source = source_of([*layers, (f"the run's settings ({as_typed(runs)})", runs)])
    return f"marker {JAX_MARKER}" if source == DEFAULT and required.is_multi else source
